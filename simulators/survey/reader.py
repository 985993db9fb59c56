"""Build the survey that a config's `[survey]` table describes."""

import math
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import format_names, prefix_errors
from lensloop.simulators.numerics.sphere import get_pixel_side
from lensloop.simulators.settings import MAX_BINS, SPHERE_DEG2, SurveySettings
from lensloop.simulators.survey.geometry import ARCMIN, MAX_PIXEL_PAIRS, Survey, broadcast_to_bins, check_map_size
from lensloop.simulators.survey.maps import read_counts
from lensloop.simulators.survey.masks import Mask, read_mask
from lensloop.simulators.survey.redshifts import compute_smail_redshifts, read_redshifts


def read_survey(settings: SurveySettings, folder: str | Path) -> Survey:
    """Return the survey of a config that names no catalogue.

    Args:
        settings: The `[survey]` table.
        folder: The directory that is the base of relative paths.
    """
    if not (settings.counts or settings.galaxies_per_arcmin2):
        raise SimulatorError(
            'survey: give either counts = "FILE", or galaxies_per_arcmin2 with pixels, nside or mask for a mock '
            "survey, or name observation.catalogue"
        )
    if not settings.shape_noise:
        raise SimulatorError("survey.shape_noise is missing; give it per component, such as shape_noise = 0.27")
    z, n_of_z = read_survey_redshifts(settings, folder)
    bin_count, mask, count_files = len(n_of_z), read_survey_mask(settings, folder), settings.counts or ()
    with prefix_errors("survey.counts"):
        count_maps = [read_counts(Path(folder, name), settings.pixel_arcmin) for name in count_files]
        if len({counts.shape[1:] for counts in count_maps}) > 1:
            raise SimulatorError(f"{format_names(count_files)} differ in shape; put every bin on one grid")
        if count_maps and (map_count := sum(map(len, count_maps))) != bin_count:
            raise SimulatorError(
                f"{map_count} map(s) in {format_names(count_files)}, but {bin_count} n(z) in "
                f"{format_names(settings.redshifts or ['survey.smail'])}; give one map and one n(z) for each bin"
            )
    shape_noise = broadcast_to_bins("survey.shape_noise", settings.shape_noise, bin_count)
    is_spherical = settings.nside or (count_maps and count_maps[0].ndim == 2)
    build_counts = _build_sphere_counts if is_spherical else _build_patch_counts
    return Survey(*build_counts(settings, count_maps, bin_count, mask), shape_noise, z, n_of_z)


def read_survey_redshifts(settings: SurveySettings, directory: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Return z (z,) and n(z) (bin, z) of `settings`, whose paths are relative to `directory`."""
    with prefix_errors("survey.redshifts"):
        paths = [Path(directory, name) for name in settings.redshifts or ()]
        z, n_of_z = compute_smail_redshifts(settings.smail) if settings.smail else read_redshifts(paths)
        if len(n_of_z) > MAX_BINS:
            raise SimulatorError(
                f"{paths[0]} gives {len(n_of_z)} bins, and the limit is {MAX_BINS}; write one z on each row"
            )
    return z, n_of_z


def read_survey_mask(settings: SurveySettings, directory: str | Path) -> Mask | None:
    """Return the mask of `settings`, whose paths are relative to `directory`, or None if it names none."""
    with prefix_errors("survey.mask"):
        return read_mask(Path(directory, settings.mask), settings.mask_threshold) if settings.mask else None


def _build_patch_counts(
    settings: SurveySettings, count_maps: list[np.ndarray], bin_count: int, mask: Mask | None
) -> tuple[np.ndarray, float]:
    """Return the counts (bin, y, x) and the pixel size in arcminutes."""
    if settings.pixel_arcmin is None:
        raise SimulatorError("survey.pixel_arcmin is missing; give the side of a pixel, such as pixel_arcmin = 4.5")
    if mask and count_maps:
        raise SimulatorError(
            "survey.mask cannot be applied to flat counts, which have no sky coordinates; "
            "set the counts to 0 where they are masked"
        )
    coverage = mask.resample_to_patch(settings.pixel_arcmin * ARCMIN, MAX_PIXEL_PAIRS) if mask else np.ones(())
    shape = coverage.shape or settings.pixels or count_maps[0].shape[1:]
    check_map_size(shape, bin_count)
    if settings.galaxies_per_arcmin2:
        densities = broadcast_to_bins("survey.galaxies_per_arcmin2", settings.galaxies_per_arcmin2, bin_count)
        count_maps = [np.full((1, *shape), density * settings.pixel_arcmin**2) * coverage for density in densities]
    return np.concatenate(count_maps), settings.pixel_arcmin


def _build_sphere_counts(
    settings: SurveySettings, count_maps: list[np.ndarray], bin_count: int, mask: Mask | None
) -> tuple[np.ndarray, float]:
    """Return the counts (bin, pixel) and the pixel size in arcminutes."""
    nside = settings.nside or math.isqrt(count_maps[0].shape[1] // 12)
    pixel_count, pixel_arcmin = 12 * nside**2, get_pixel_side(nside) / ARCMIN
    if settings.pixel_arcmin:
        raise SimulatorError(
            f"survey.pixel_arcmin is for flat patches, and this is HEALPix of nside {nside}; remove it"
        )
    check_map_size((pixel_count,), bin_count)
    coverage = mask.resample_to_sphere(nside) if mask else np.ones(())
    if not settings.galaxies_per_arcmin2:
        counts = np.concatenate(count_maps)
        if mask:
            mask.require_overlap(max(1 - np.dot(counts, coverage > 0) / counts.sum(axis=1)))
        return counts * (coverage > 0), pixel_arcmin
    cap_pixel_count = math.ceil(pixel_count * min((settings.area_deg2 or SPHERE_DEG2) / SPHERE_DEG2, 1))
    densities = broadcast_to_bins("survey.galaxies_per_arcmin2", settings.galaxies_per_arcmin2, bin_count)
    counts = np.zeros((bin_count, pixel_count))
    counts[:, -cap_pixel_count:] = densities[:, None] * pixel_arcmin**2
    return counts * coverage, pixel_arcmin
