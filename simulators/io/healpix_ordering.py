"""Detect NESTED order in a HEALPix array that has no header."""

import functools
import math

import ducc0
import numpy as np

_SIGNIFICANCE_SIGMA = 5.0
_MIN_VARIANCE_GAIN = 0.05
_MAX_GAP_PIXELS = 6
_MAX_STRIPE_FRAGMENTS = 2
_CHUNK_PIXELS = 2**20
_SAMPLE_PIXELS = 2**13


def appears_nested(values: np.ndarray) -> bool:
    """Return whether the full-sky map `values`, (pixel,), is spatially coherent as NESTED and not as RING.

    The wrong order scatters neighbouring pixels, so a degraded map retains less variance. That alone would reject a
    thin RING stripe, whose consecutive indices are compact in NESTED order, so RING must also give more fragments.
    """
    nside = math.isqrt(len(values) // 12)
    if nside.bit_count() != 1:
        return False
    values = np.nan_to_num(values, posinf=0, neginf=0)
    # The footprint is the clearest structure. A full-sky map is thresholded instead.
    indicator = values != 0 if (values == 0).mean() > 0.01 else values > values.mean()
    nested_base, ring_base = (ducc0.healpix.Healpix_Base(nside, ordering) for ordering in ("NEST", "RING"))
    as_nested, as_ring = indicator, indicator[nested_base.nest2ring(np.arange(len(values)))]
    variance, is_smoother = indicator.var(), False
    while len(as_nested) > 48 and not is_smoother:
        as_nested, as_ring = (level.reshape(-1, 4).mean(axis=1) for level in (as_nested, as_ring))
        nested_variance, ring_variance = as_nested.var(), as_ring.var()
        # The ratio of two variances of N white-noise samples scatters by 2 / sqrt(N).
        threshold = _MIN_VARIANCE_GAIN + _SIGNIFICANCE_SIGMA * 2 / math.sqrt(len(as_nested))
        is_smoother = nested_variance - ring_variance > threshold * min(ring_variance, variance - nested_variance)
    if not is_smoother:
        return False
    # Small holes fragment a thin stripe too, but it is connected once the short gaps along its rings are filled.
    filled = np.convolve(indicator, np.ones(_MAX_GAP_PIXELS + 1, bool), "same")
    if _count_fragments(filled, ring_base) <= _MAX_STRIPE_FRAGMENTS:
        return False
    return _count_fragments(indicator, ring_base) > _count_fragments(indicator, nested_base) + 1


def _count_fragments(indicator: np.ndarray, base: ducc0.healpix.Healpix_Base) -> int:
    """Count the set pixels with no set neighbour to the west or north: about one per connected region."""
    pixels, fragment_count = np.flatnonzero(indicator), 0
    for start in range(0, len(pixels), _CHUNK_PIXELS):
        # The columns are SW, W, NW, N, NE, E, SE and S, with -1 where a pixel has no such neighbour.
        neighbours = base.neighbors(pixels[start : start + _CHUNK_PIXELS])[:, 1:5]
        fragment_count += int(np.count_nonzero(~(indicator[neighbours] & (neighbours >= 0)).any(axis=1)))
    return fragment_count


def is_smoother_as_nested(values: np.ndarray) -> bool:
    """Return whether the continuous full-sky field `values`, (pixel,), is significantly smoother in NESTED order.

    It is a sign test on a sample of pixels and their neighbours, so its cost is the same at any resolution.
    """
    nside = math.isqrt(len(values) // 12)
    if nside.bit_count() != 1:
        return False
    pixels, *neighbour_tables = _sample_neighbours(nside)
    centres = values[pixels, None].astype(np.float32)
    ring_roughness, nested_roughness = (np.abs(values[table] - centres).sum(axis=1) for table in neighbour_tables)
    signs = np.sign(ring_roughness - nested_roughness)
    return bool(signs.sum() > _SIGNIFICANCE_SIGMA * math.sqrt(np.count_nonzero(signs)))


@functools.lru_cache(maxsize=2)
def _sample_neighbours(nside: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sample of pixels, and the four that share an edge with each, in RING and in NESTED order."""
    pixel_count = 12 * nside**2
    pixels = np.sort(np.random.default_rng(0).choice(pixel_count, min(pixel_count // 4, _SAMPLE_PIXELS), replace=False))
    ring, nested = (ducc0.healpix.Healpix_Base(nside, order).neighbors(pixels)[:, ::2] for order in ("RING", "NEST"))
    return pixels, ring, nested
