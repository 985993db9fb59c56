"""Grid a catalogue into a survey and its shear maps, on a flat patch or the sphere."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import prefix_errors
from lensloop.simulators.numerics.sphere import get_pixel_side
from lensloop.simulators.observation.catalogues.calibration import Calibration, Galaxies
from lensloop.simulators.observation.catalogues.duplicates import DuplicateDetector
from lensloop.simulators.observation.catalogues.pixel_sums import PixelSums
from lensloop.simulators.observation.catalogues.selection import Catalogue
from lensloop.simulators.observation.settings import CatalogueSettings
from lensloop.simulators.settings import MIN_SIDE, SurveySettings
from lensloop.simulators.survey.geometry import ARCMIN, Survey, broadcast_to_bins, check_map_size
from lensloop.simulators.survey.reader import read_survey_mask, read_survey_redshifts
from lensloop.simulators.survey.tangent_plane import BoundingBox, TangentPlane

MAX_DEFAULT_PATCH_DEG = 20.0
"""By default a wider survey is gridded on the sphere."""
DEFAULT_NSIDE = 512
MAX_DEFAULT_SIDE = 256
MIN_DEFAULT_PIXEL_ARCMIN = 1.0
MIN_DEFAULT_GALAXIES_PER_PIXEL = 10
SHAPE_NOISE_RANGE = (0.03, 0.71)
"""The plausible rms per component. Ellipticities that all have |e| = 1 give 0.707."""
RESPONSE_RANGE = (0.1, 3.0)
MAX_GALAXIES_PER_ARCMIN2 = 2000.0
"""Ten times the deepest survey's density. Radians that are read as degrees inflate it 3,283 times."""


@dataclass(frozen=True)
class GriddedCatalogue:
    """The result of `grid_catalogue`."""

    survey: Survey
    shear: np.ndarray
    """(bin, component, y, x), or (bin, component, pixel); 0 where there are no galaxies."""
    metadata: dict[str, Any]
    """JSON: the columns that were read, the row counts, and each bin's response and mean shear."""


def compute_ring_pixels(nside: int, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Return the RING pixel indices at `nside` of `ra` and `dec`, each (point,) in degrees."""
    # ducc0 fails an assertion for a negative longitude within round-off of 0.
    angles = np.column_stack([90 - dec, np.mod(ra, 360, out=ra.copy(), where=ra < 0)])
    return ducc0.healpix.Healpix_Base(nside, "RING").ang2pix(angles * (np.pi / 180))


class _SphereGrid:
    def __init__(self, nside: int, bin_count: int) -> None:
        check_map_size((12 * nside**2,), bin_count)
        self._nside, self.pixel_arcmin = nside, get_pixel_side(nside) / ARCMIN
        self.sums = PixelSums(bin_count, 12 * nside**2)

    def add_galaxies(self, galaxies: Galaxies) -> None:
        self.sums.add_galaxies(galaxies, compute_ring_pixels(self._nside, galaxies.ra, galaxies.dec))

    def crop_to_pixels(self, bin_pixels: list[np.ndarray]) -> tuple[tuple[int, ...], list[np.ndarray]]:
        return (12 * self._nside**2,), bin_pixels


class _PatchGrid:
    """A square that contains the bounding circle of the galaxies, and is cropped after they are added."""

    def __init__(self, bounds: BoundingBox, pixel_arcmin: float, bin_count: int) -> None:
        self._plane, self.pixel_arcmin = TangentPlane.from_bounds(bounds), pixel_arcmin
        self._half_side = math.ceil(math.tan(bounds.radius) / (pixel_arcmin * ARCMIN)) + 1
        check_map_size((self._half_side // 2, self._half_side // 2), bin_count)
        self.sums = PixelSums(bin_count, 4 * self._half_side**2)

    def add_galaxies(self, galaxies: Galaxies) -> None:
        x, y, phase = self._plane.project_points(galaxies.ra, galaxies.dec)
        column, row = ((axis / (self.pixel_arcmin * ARCMIN) + self._half_side).astype(np.int64) for axis in (x, y))
        e1 = phase.real * galaxies.e1 - phase.imag * galaxies.e2
        e2 = phase.imag * galaxies.e1 + phase.real * galaxies.e2
        self.sums.add_galaxies(galaxies._replace(e1=e1, e2=e2), row * 2 * self._half_side + column)

    def crop_to_pixels(self, bin_pixels: list[np.ndarray]) -> tuple[tuple[int, ...], list[np.ndarray]]:
        """Return the shape of the cropped maps, and `bin_pixels` as flat indices into them."""
        positions = [np.array(np.divmod(pixels, 2 * self._half_side)) for pixels in bin_pixels]
        low = np.min([position.min(axis=1) for position in positions], axis=0)
        high = np.max([position.max(axis=1) for position in positions], axis=0)
        shape = tuple(ducc0.fft.good_size(max(int(side), MIN_SIDE), True) for side in high - low + 1)
        check_map_size(shape, len(bin_pixels))
        corner = low - (shape - (high - low + 1)) // 2
        return shape, [np.ravel_multi_index(tuple(position - corner[:, None]), shape) for position in positions]


def grid_catalogue(settings: SurveySettings, observation: CatalogueSettings, directory: str | Path) -> GriddedCatalogue:
    """Read, calibrate and grid a catalogue.

    A pixel's shear is Σ w e / (R Σ w), where R is the weighted mean response of its whole redshift bin. Its count is
    its fraction, by weight, of the bin's effective number of galaxies (Σ w)² / Σ w².

    Args:
        settings: The `[survey]` table: the grid, the mask and n(z).
        observation: The `[observation]` table.
        directory: The base of relative paths.
    """
    for key in ("counts", "pixels", "galaxies_per_arcmin2", "area_deg2"):
        if getattr(settings, key):
            raise SimulatorError(f"survey.{key} is not needed, since observation.catalogue gives it; remove it")
    if settings.nside and settings.pixel_arcmin:
        raise SimulatorError("survey.pixel_arcmin makes a flat patch and survey.nside a sphere; remove one")
    z, n_of_z = read_survey_redshifts(settings, directory)
    bin_count, mask = len(n_of_z), read_survey_mask(settings, directory)
    with prefix_errors("observation.catalogue"):
        catalogue = Catalogue(observation, directory, bin_count, mask)
        calibration, grid = Calibration(catalogue), _choose_grid(settings, catalogue)
        duplicates = DuplicateDetector(observation.catalogue or ())
        for file_index, rows in catalogue.iter_rows():
            duplicates.add_rows(file_index, rows)
            grid.add_galaxies(calibration.calibrate_rows(rows))
        duplicates.require_unique()

        galaxy_counts, weight_sums, squared_weight_sums, response_sums, variance_differences = grid.sums.totals.T
        if not galaxy_counts.all():
            raise SimulatorError(f"{catalogue.name} has no galaxy in bin {galaxy_counts.argmin()}; correct the bins")
        response = response_sums / weight_sums * calibration.response_scale
        _require_within(RESPONSE_RANGE, response, "a mean response", "check observation.response and its columns")
        bin_pixels, bin_sums = zip(*map(grid.sums.get_bin_sums, range(bin_count)), strict=True)
        moments = np.array([sums[1:4].sum(axis=1) for sums in bin_sums])
        mean_shear = moments[:, :2] / (weight_sums * response)[:, None]
        shape_noise = np.sqrt(moments[:, 2] / (2 * squared_weight_sums)) / response
        imbalance = variance_differences / (moments[:, 2] + 1e-300)
        _check_ellipticities(catalogue, shape_noise, mean_shear, imbalance, galaxy_counts)
        density = max(galaxy_counts / list(map(len, bin_pixels))) / grid.pixel_arcmin**2
        if density > MAX_GALAXIES_PER_ARCMIN2:
            raise SimulatorError(
                f"{catalogue.name} has {density:.0f} galaxies per arcmin²; expected at most "
                f"{MAX_GALAXIES_PER_ARCMIN2:.0f}: if RA and DEC are in radians, set observation.radians = true"
            )
        shape, bin_indices = grid.crop_to_pixels(list(bin_pixels))
    if settings.shape_noise and not np.allclose(
        broadcast_to_bins("survey.shape_noise", settings.shape_noise, bin_count), shape_noise, 0.1
    ):
        raise SimulatorError(
            f"survey.shape_noise is {list(settings.shape_noise)}, but the catalogue gives "
            f"{shape_noise.round(3).tolist()} per component; remove the key, or correct observation.response"
        )

    counts = np.zeros((bin_count, math.prod(shape)))
    shear, noise_moments = np.zeros((2, bin_count, 2, math.prod(shape)), np.float32)
    for index, (pixels, (weight, e1, e2, square, fourth_power)) in enumerate(zip(bin_indices, bin_sums, strict=True)):
        counts[index, pixels] = weight * (weight_sums[index] / squared_weight_sums[index])
        normalisation = 1 / (weight * response[index])
        outputs = (*shear[index], *noise_moments[index])
        for output, values in zip(outputs, (e1, e2, np.sqrt(square / 2), np.sqrt(np.sqrt(fourth_power))), strict=True):
            output[pixels] = values * normalisation
    metadata = {
        "columns": catalogue.columns.roles,
        "rows": dict(catalogue.row_counts),
        "response": response.tolist(),
        "mean_shear": mean_shear.tolist(),
    }
    if calibration.selection_response is not None:
        metadata["selection_response"] = calibration.selection_response.tolist()
    shear, noise_moments = shear.reshape(bin_count, 2, *shape), noise_moments.reshape(bin_count, 2, *shape)
    survey = Survey(counts.reshape(bin_count, *shape), grid.pixel_arcmin, shape_noise, z, n_of_z, noise_moments)
    return GriddedCatalogue(survey, shear, metadata)


def _choose_grid(settings: SurveySettings, catalogue: Catalogue) -> _SphereGrid | _PatchGrid:
    """Without `settings.nside` this takes one pass over the catalogue, to find its bounds."""
    if settings.nside:
        return _SphereGrid(settings.nside, catalogue.bin_count)
    bounds = BoundingBox()
    for _, rows in catalogue.iter_rows():
        bounds.add_points(rows["ra"], rows["dec"])
    if settings.pixel_arcmin:
        return _PatchGrid(bounds, settings.pixel_arcmin, catalogue.bin_count)
    if bounds.width_deg > MAX_DEFAULT_PATCH_DEG:
        return _SphereGrid(DEFAULT_NSIDE, catalogue.bin_count)
    pixel_count = catalogue.row_counts["used"] / catalogue.bin_count / MIN_DEFAULT_GALAXIES_PER_PIXEL
    pixel_arcmin = round(60 * bounds.width_deg / min(MAX_DEFAULT_SIDE, math.sqrt(pixel_count)), 1)
    return _PatchGrid(bounds, max(pixel_arcmin, MIN_DEFAULT_PIXEL_ARCMIN), catalogue.bin_count)


def _check_ellipticities(
    catalogue: Catalogue,
    shape_noise: np.ndarray,
    mean_shear: np.ndarray,
    imbalance: np.ndarray,
    galaxy_counts: np.ndarray,
) -> None:
    """Raise unless orientations are isotropic. `imbalance` is the components' variance difference over their sum."""
    e1, e2 = (catalogue.columns.roles[role] for role in ("e1", "e2"))
    remedy = f"check that observation.columns e1={e1!r} and e2={e2!r} are the two ellipticity components"
    _require_within(
        SHAPE_NOISE_RANGE, shape_noise, "an rms ellipticity per component", f"{remedy}, and observation.response"
    )
    if e1 == e2:
        raise SimulatorError(f"e1 and e2 are the same column; {remedy}")
    for index, limit in enumerate(0.3 + 5 / np.sqrt(galaxy_counts)):
        if (mean := np.abs(mean_shear[index]).max()) > limit * shape_noise[index]:
            raise SimulatorError(
                f"bin {index} has a mean ellipticity of {mean:.3g}; expected at most "
                f"{limit * shape_noise[index]:.3g}: {remedy}"
            )
        if abs(imbalance[index]) > limit:
            raise SimulatorError(
                f"bin {index} has a variance imbalance of {imbalance[index]:.2f} between the components; "
                f"expected at most {limit:.2f}: {remedy}"
            )


def _require_within(limits: tuple[float, float], values: np.ndarray, quantity: str, remedy: str) -> None:
    for index, value in enumerate(values):
        if not limits[0] <= value <= limits[1]:
            raise SimulatorError(
                f"bin {index} has {quantity} of {value:.3g}; expected {limits[0]:g} to {limits[1]:g}: {remedy}"
            )
