"""Sums over the galaxies of each pixel, in a compiled loop."""

import numba
import numpy as np

from lensloop.simulators.observation.catalogues.calibration import Galaxies


class PixelSums:
    """Sparse sums for `bin_count` maps of `pixel_count` pixels. An empty pixel takes four bytes."""

    def __init__(self, bin_count: int, pixel_count: int) -> None:
        self._row_indices = np.zeros((bin_count, pixel_count), np.int32)
        """Each pixel's row of `_sums`; 0 for an empty pixel."""
        # Zero pages take no memory until they are written, so a large initial capacity is free and avoids copies.
        self._sums, self._row_count = np.zeros((min(bin_count * pixel_count, 2**22), 5)), 1
        self.totals = np.zeros((bin_count, 5))
        """For each bin, the sums of 1, w, w², w R, and w² (e1² - e2²)."""

    def add_galaxies(self, galaxies: Galaxies, pixels: np.ndarray) -> None:
        """Add `galaxies`, whose flat pixel indices are `pixels`, (galaxy,)."""
        if (required_count := self._row_count + len(pixels)) > len(self._sums):
            resized = np.zeros((2 * required_count, 5))
            resized[: self._row_count] = self._sums[: self._row_count]
            self._sums = resized
        self._row_count = _accumulate_sums(
            self._row_indices, self._sums, self._row_count, self.totals, pixels, *galaxies[2:]
        )

    def get_bin_sums(self, bin_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the occupied pixels of `bin_index`, and their sums of w, w e1, w e2, |w e|² and |w e|⁴, (5, pixel)."""
        pixels = np.flatnonzero(self._row_indices[bin_index])
        return pixels, self._sums.take(self._row_indices[bin_index, pixels], axis=0).T.copy()


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _accumulate_sums(
    row_indices: np.ndarray,
    sums: np.ndarray,
    row_count: int,
    totals: np.ndarray,
    pixels: np.ndarray,
    e1: np.ndarray,
    e2: np.ndarray,
    weight: np.ndarray,
    response: np.ndarray,
    bins: np.ndarray,
) -> int:
    # Separate short loops let the CPU overlap the cache misses of many scattered reads.
    rows = np.empty(len(pixels), np.int32)
    for i in range(len(pixels)):
        rows[i] = row_indices[bins[i], pixels[i]]
    for i in range(len(pixels)):
        if rows[i] == 0:
            if row_indices[bins[i], pixels[i]] == 0:
                row_indices[bins[i], pixels[i]] = row_count
                row_count += 1
            rows[i] = row_indices[bins[i], pixels[i]]
    for i in range(len(pixels)):
        row, weighted_e1, weighted_e2 = rows[i], weight[i] * e1[i], weight[i] * e2[i]
        square = weighted_e1 * weighted_e1 + weighted_e2 * weighted_e2
        sums[row, 0] += weight[i]
        sums[row, 1] += weighted_e1
        sums[row, 2] += weighted_e2
        sums[row, 3] += square
        sums[row, 4] += square * square
        index, w = bins[i], weight[i]
        totals[index, 0] += 1
        totals[index, 1] += w
        totals[index, 2] += w * w
        totals[index, 3] += w * response[i]
        totals[index, 4] += w * w * (e1[i] * e1[i] - e2[i] * e2[i])
    return row_count
