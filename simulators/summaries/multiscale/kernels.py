"""Sums over the pixels of float32 maps. In NumPy they would cost several times as much as a Fourier transform.

Masks are uint8, 1 inside the footprint. Sums are vectorised in float32 within a block that fits the L1 cache, and
accumulated in float64. Importing Numba is slow, so the statistics import this module on first use.
"""

import numba
import numpy as np

_BLOCK_SIZE = 1024
# Full fastmath would assume that no height edge is infinite.
_compile_kernel = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")


@_compile_kernel
def _sum_products(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return total  # type: ignore[return-value]


@_compile_kernel
def compute_masked_mean(values: np.ndarray, mask: np.ndarray, pixel_count: int) -> float:
    """Return the mean of `values` (pixel,) over `mask` (pixel,), which has `pixel_count` ones."""
    total = 0.0
    for start in range(0, len(values), _BLOCK_SIZE):
        total += _sum_products(values[start : start + _BLOCK_SIZE], mask[start : start + _BLOCK_SIZE])
    return total / pixel_count


@_compile_kernel
def subtract_mean(values: np.ndarray, mask: np.ndarray, mean: float) -> None:
    """Subtract `mean` from `values` (pixel,) in place, and set them to 0 outside `mask` (pixel,)."""
    offset = np.float32(mean)
    for index in range(len(values)):
        values[index] = (values[index] - offset) * mask[index]


@_compile_kernel
def compute_modulus(components: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm (pixel,) of `components` (1 or 2, pixel)."""
    first, second, modulus = components[0], components[-1], np.empty(components.shape[1], np.float32)
    if len(components) == 1:
        return np.abs(first)
    for index in range(len(modulus)):
        modulus[index] = np.sqrt(first[index] * first[index] + second[index] * second[index])
    return modulus


@_compile_kernel
def sum_moments(maps: np.ndarray, pairs: np.ndarray, triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums over pixels of products of two maps, (pair,), and of three maps, (triple,).

    Args:
        maps: (bin, pixel).
        pairs: Indices of bins, (pair, 2).
        triples: Indices of bins, (triple, 3). Their first two columns repeat each of `pairs`, in order.
    """
    second, third, product = np.zeros(len(pairs)), np.zeros(len(triples)), np.empty(_BLOCK_SIZE, np.float32)
    for start in range(0, maps.shape[1], _BLOCK_SIZE):
        stop, triple = start + _BLOCK_SIZE, 0
        for pair in range(len(pairs)):
            left, right = maps[pairs[pair, 0], start:stop], maps[pairs[pair, 1], start:stop]
            total = np.float32(0)
            for index in range(len(left)):
                product[index] = left[index] * right[index]
                total += product[index]
            second[pair] += total
            while (
                triple < len(triples) and triples[triple, 0] == pairs[pair, 0] and triples[triple, 1] == pairs[pair, 1]
            ):
                third[triple] += _sum_products(maps[triples[triple, 2], start:stop], product)
                triple += 1
    return second, third


@_compile_kernel
def sum_magnitudes_by_height(values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the sum of |value| in each interval [edges[k], edges[k + 1]), (interval,).

    Args:
        values: The map, (pixel,).
        mask: The pixels to sum over, (pixel,).
        edges: Increasing float32 heights, (interval + 1,).
    """
    totals, magnitudes = np.zeros(len(edges) - 1), np.empty(_BLOCK_SIZE, np.float32)
    for start in range(0, len(values), _BLOCK_SIZE):
        block, block_mask = values[start : start + _BLOCK_SIZE], mask[start : start + _BLOCK_SIZE]
        for index in range(len(block)):
            magnitudes[index] = abs(block[index]) * block_mask[index]
        for interval in range(len(totals)):
            low, high, total = edges[interval], edges[interval + 1], np.float32(0)
            for index in range(len(block)):
                magnitude = magnitudes[index]
                total += magnitude if (block[index] >= low) & (block[index] < high) else np.float32(0)
            totals[interval] += total
    return totals


@_compile_kernel
def sum_excess_by_height(values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the sum of clip(value, edges[k], edges[k + 1]) − edges[k] for each interval k, (interval,).

    Args:
        values: The map, (pixel,).
        mask: The pixels to sum over, (pixel,).
        edges: Increasing float32 heights, of which only the last may be infinite, (interval + 1,).
    """
    totals, heights = np.zeros(len(edges) - 1), np.empty(_BLOCK_SIZE, np.float32)
    for start in range(0, len(values), _BLOCK_SIZE):
        block, block_mask = values[start : start + _BLOCK_SIZE], mask[start : start + _BLOCK_SIZE]
        lowest = edges[0]
        for index in range(len(block)):
            height = block[index]
            heights[index] = height if block_mask[index] else lowest
        for interval in range(len(totals)):
            low, width, total = edges[interval], edges[interval + 1] - edges[interval], np.float32(0)
            for index in range(len(block)):
                excess = heights[index] - low
                excess = excess if excess < width else width
                total += excess if excess > 0 else np.float32(0)
            totals[interval] += total
    return totals


@_compile_kernel
def mark_flat_peaks(values: np.ndarray, mask: np.ndarray, column_count: int) -> np.ndarray:
    """Return whether each pixel is in the mask and above its eight neighbours, (pixel,).

    Args:
        values: The rows of a patch, (pixel,).
        mask: The pixels that may be peaks, (pixel,). It must be 0 on the border.
        column_count: Length of a row.
    """
    is_peak = np.zeros(len(values), np.bool_)
    above, middle, below = values, values[column_count:], values[2 * column_count :]
    interior_mask, interior = mask[column_count + 1 :], is_peak[column_count + 1 :]
    for index in range(len(below) - 2):
        height, is_highest = middle[index + 1], interior_mask[index] != 0
        is_highest &= (height > above[index]) & (height > above[index + 1]) & (height > above[index + 2])
        is_highest &= (height > below[index]) & (height > below[index + 1]) & (height > below[index + 2])
        interior[index] = is_highest & (height > middle[index]) & (height > middle[index + 2])
    return is_peak


@_compile_kernel
def mark_sphere_peaks(values: np.ndarray, mask: np.ndarray, pixels: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return whether each pixel is in the mask and above its neighbours, (pixel,).

    Args:
        values: The map, (pixel,).
        mask: The pixels that may be peaks, (pixel,).
        pixels: Indices that include those of the mask, (candidate,).
        neighbours: Their neighbours' indices, (8, candidate).
    """
    is_peak = np.zeros(len(values), np.bool_)
    for candidate, pixel in enumerate(pixels):
        for direction in (0, 4, 2, 6, 1, 5, 3, 7):
            if values[pixel] <= values[neighbours[direction, candidate]]:
                break
        else:
            is_peak[pixel] = mask[pixel]
    return is_peak


@_compile_kernel
def count_by_height(heights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the number of `heights` (value,) in each interval [edges[k], edges[k + 1]) of `edges`, (interval,)."""
    counts = np.zeros(len(edges) - 1)
    for interval in range(len(counts)):
        low, high, count = edges[interval], edges[interval + 1], 0
        for index in range(len(heights)):
            count += (heights[index] >= low) & (heights[index] < high)
        counts[interval] = count
    return counts
