"""Shear from external convergence on a flat grid."""

import itertools

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.numerics import fourier
from lensloop.simulators.settings import ExternalSettings
from lensloop.simulators.survey import Survey


def render_flat_convergence(
    kappa: np.ndarray, survey: Survey, settings: ExternalSettings, max_patch_count: int
) -> dict[str, np.ndarray]:
    """Return `kappa` (bin, y, x) of the first patch and `shear` (patch, bin, component, y, x) of disjoint patches.

    Args:
        kappa: Float32 convergence, (bin, y, x).
        survey: A flat survey.
        settings: Provides the maps' pixel size, and the number of patches if the user has set it.
        max_patch_count: The limit on the number of patches.
    """
    factor = get_oversampling_factor(survey, settings)
    shape, (rows, columns) = kappa.shape[1:], np.multiply(survey.shape, factor).tolist()
    corners = list(itertools.product(range(0, shape[0] - rows + 1, rows), range(0, shape[1] - columns + 1, columns)))
    if not settings.map_pixel_arcmin and shape != survey.shape:
        raise SimulatorError(
            f"the convergence has {shape[0]} × {shape[1]} pixels; expected the survey's {rows} × {columns}. If it is "
            "finer or larger, set simulator.map_pixel_arcmin"
        )
    if len(corners) < (settings.patches or 1):
        raise SimulatorError(
            f"the convergence has {shape[0]} × {shape[1]} pixels, which hold {len(corners)} patch(es) of {rows} × "
            f"{columns}; expected {settings.patches or 1}. Use larger maps, or lower simulator.patches"
        )

    def cut_patch(maps: np.ndarray, y: int, x: int) -> np.ndarray:
        blocks = maps[..., y : y + rows, x : x + columns].reshape(*maps.shape[:-2], -1, factor, survey.shape[1], factor)
        return blocks.mean(axis=(-3, -1))

    shear = np.array([_compute_shear(values) for values in kappa])
    return {
        "kappa": cut_patch(kappa, 0, 0),
        "shear": np.array([cut_patch(shear, *corner) for corner in corners[:max_patch_count]]),
    }


def get_oversampling_factor(survey: Survey, settings: ExternalSettings) -> int:
    """Return the number of map pixels along one side of a pixel of `survey`, according to `settings`."""
    ratio = survey.pixel_arcmin / (settings.map_pixel_arcmin or survey.pixel_arcmin)
    if survey.nside and settings.map_pixel_arcmin:
        raise SimulatorError("simulator.map_pixel_arcmin is for flat maps, and the survey is on the sphere; remove it")
    if abs(ratio - round(ratio)) > 2e-3 * ratio:
        raise SimulatorError(
            f"survey.pixel_arcmin is {ratio:.4g} times simulator.map_pixel_arcmin; expected a whole number. Set it to "
            f"{max(round(ratio), 1) * survey.pixel_arcmin / ratio:.6g}"
        )
    return round(ratio)


def _compute_shear(kappa: np.ndarray) -> np.ndarray:
    """Return the shear (component, y, x) of `kappa` (y, x).

    Shear depends on the matter outside the map too. Mirror images stand in for it: they have the same spectrum and no
    discontinuity. A periodic map would have none of the B modes that the edges of an observed patch cause.
    """
    rows, columns = kappa.shape
    modes = fourier.compute_rfft2(np.pad(kappa, [(0, rows), (0, columns)], "symmetric"))
    phases = fourier.compute_spin_phase((2 * rows, 2 * columns))
    return np.array([fourier.compute_irfft2(phase * modes, 2 * columns)[:rows, :columns] for phase in phases])
