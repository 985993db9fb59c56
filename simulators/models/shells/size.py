"""The resolution, extent and memory of a simulated sky. Config checks import this, so it loads no slow library."""

import math
from dataclasses import dataclass

import ducc0
import numpy as np
import psutil

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.models.shells.layout import RingLayout, find_ring_layout
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import ModelSettings, RenderSettings
from lensloop.simulators.survey import Survey
from lensloop.simulators.survey.tangent_plane import MAX_WIDTH_DEG

MAX_SKY_NSIDE = 4096
_MARGIN = math.radians(5)
"""Margin of simulated matter around the patches, which contributes to their shear; at most half a patch side."""
_LIBRARY_BYTES = 300e6
_EXTERNAL_SHELL_COUNT, _BASIS_SIZE_PER_BIN = 70, 10
"""Typical values, for the memory estimate."""


@dataclass(frozen=True)
class Box:
    """A periodic N-body box.

    Attributes:
        side: Side length in Mpc/h.
        particles: Particles per side.
        mesh: Force mesh cells per side.
    """

    side: float
    particles: int
    mesh: int


@dataclass(frozen=True)
class SkySize:
    """The dimensions of a simulated sky.

    Attributes:
        nside: HEALPix resolution.
        radius: Radius of the simulated cap around the north pole, in radians.
        centres: Colatitude and longitude of each patch in radians, (patch, 2).
        box: The N-body box, if the model has one.
        memory_bytes: Estimated peak memory of one simulation, in bytes.
        layout: On the sphere, the footprints' placements if they replace `centres`.
    """

    nside: int
    radius: float
    centres: np.ndarray
    box: Box | None
    memory_bytes: float
    layout: RingLayout | None = None


def compute_sky_size(
    survey: Survey,
    settings: RenderSettings,
    patch_count: int,
    ell_max: np.ndarray,
    box: Box | None = None,
    has_basis: bool = False,
) -> SkySize:
    """Return the smallest sky that contains the patches and resolves the summaries.

    Args:
        survey: Provides the geometry.
        settings: The `[simulator]` table.
        patch_count: Number of patches, or of footprints on the sphere.
        ell_max: Highest multipole that the summaries use, (bin,).
        box: The N-body box, which counts towards the memory estimate.
        has_basis: Whether a basis for fast parameters counts towards the memory estimate.

    Raises:
        SimulatorError: If the sky exceeds the limit on patch width, resolution or memory.
    """
    layout = None
    if survey.nside:
        nside, radius, centres = (
            survey.nside,
            math.pi,
            _compute_spiral_points(patch_count, 4 * math.pi / patch_count, 0),
        )
        if not (isinstance(settings, ModelSettings) and settings.full_sky):
            layout = find_ring_layout(survey.footprint.any(axis=0), patch_count)
    else:
        nside = 16 * ducc0.fft.good_size(math.ceil(ell_max.max() / sphere.RESOLVED_ELL_PER_NSIDE / 16))
        sides = np.multiply(survey.shape, survey.pixel)
        if sides.max() > math.radians(MAX_WIDTH_DEG):
            raise SimulatorError(
                f"survey: a patch {math.degrees(sides.max()):.0f}° wide is too curved to cut from the simulated sky; "
                f"expected at most {MAX_WIDTH_DEG:g}°. Give HEALPix counts"
            )
        if nside > MAX_SKY_NSIDE:
            raise SimulatorError(
                f"summaries: the highest multipole is {ell_max.max():.0f}; a simulated sky supports at most "
                f"{sphere.RESOLVED_ELL_PER_NSIDE * MAX_SKY_NSIDE:.0f}. Lower power.ell_max, "
                "or raise peaks.smoothing_arcmin"
            )
        centres = _compute_spiral_points(patch_count, min(sides.prod(), 4 * math.pi / patch_count), 0.5)
        margin = max(min(_MARGIN, sides.max() / 2), 16 * sphere.get_pixel_side(nside))
        radius = min(centres[-1, 0] + np.hypot(*sides) / 2 + margin, math.pi)
    memory_bytes = _estimate_memory(survey, settings, patch_count, nside, radius, box)
    if has_basis:
        map_count = _count_shells(settings)
        map_count = map_count if settings.source_clustering else min(map_count, _BASIS_SIZE_PER_BIN * survey.bins)
        pixel_count = patch_count * int(np.count_nonzero(survey.footprint.any(axis=0)))
        memory_bytes += map_count * ((8 + 4 * settings.source_clustering) * pixel_count + 16 * nside**2)
    size = SkySize(nside, radius, centres, box, memory_bytes, layout)
    check_memory(size, settings.memory_gb)
    return size


def check_memory(size: SkySize, memory_gb: float | None = None) -> None:
    """Raise `SimulatorError` if a simulation does not fit in memory.

    Args:
        size: Provides the estimate.
        memory_gb: The limit in GB; by default this machine's total memory.
    """
    available_gb = memory_gb or psutil.virtual_memory().total / 1e9
    if size.memory_bytes / 1e9 > available_gb:
        keys_to_lower = "nbody.particles, nbody.mesh or patches" if size.box else "patches, or the survey's nside"
        limit_source = "simulator.memory_gb is" if memory_gb else "this machine has"
        raise SimulatorError(
            f"simulator: one simulation needs about {size.memory_bytes / 1e9:.1f} GB, and {limit_source} "
            f"{available_gb:.1f} GB; lower {keys_to_lower}, or run on larger workers and set memory_gb to their memory"
        )


def _count_shells(settings: RenderSettings) -> int:
    return settings.shells if isinstance(settings, ModelSettings) else _EXTERNAL_SHELL_COUNT


def _compute_spiral_points(point_count: int, area: float, offset: float) -> np.ndarray:
    """Return (point, 2) angles on a golden-angle spiral from the north pole, with `area` steradians per point."""
    index = np.arange(point_count)
    colatitude = np.arccos(np.maximum(1 - (index + offset) * area / (2 * np.pi), -1))
    return np.column_stack([colatitude, index * np.pi * (3 - np.sqrt(5)) % (2 * np.pi)])


def _estimate_memory(
    survey: Survey, settings: RenderSettings, patch_count: int, nside: int, radius: float, box: Box | None
) -> float:
    """Return the peak memory in bytes, from the arrays that are allocated at the same time."""
    pixel_count, mode_count = 6 * nside**2 * (1 - math.cos(radius)), (sphere.LMAX_PER_NSIDE * nside) ** 2 / 2
    output_pixel_count, bin_count = patch_count * survey.counts[0].size, survey.bins
    base_bytes = _LIBRARY_BYTES + 60 * survey.counts.size + (30 + 16 * bin_count) * mode_count
    base_bytes += settings.source_clustering * 8 * _count_shells(settings) * mode_count
    # A particle has a position, a momentum and two displacements; a cell has a value and half a complex mode.
    matter_bytes = 48 * box.particles**3 + 8 * (box.mesh + 6) ** 3 + 24 * pixel_count if box else 32 * mode_count
    shell_bytes = matter_bytes + (12 + 4 * bin_count) * pixel_count
    view_bytes = (16 + 8 * bin_count + settings.source_clustering * (16 + 12 * bin_count)) * output_pixel_count
    if not survey.nside:
        # The patches' directions, and the oversampled grid that they are interpolated from.
        view_bytes += 40 * output_pixel_count + 250 * mode_count + 60 * bin_count**2 * survey.counts[0].size
    return base_bytes + max(shell_bytes, view_bytes)
