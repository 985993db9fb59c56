"""Read and write the arrays `summary` and `fast` one chunk at a time.

Rows may differ in their number of realisations by a factor of thousands, so no function here pads them all to the
longest.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import zarr

from lensloop.storage.arrays import CheckedStore
from lensloop.storage.threads import map_in_threads

_TARGET_CHUNK_BYTES = 2**20
_FILE_COST_BYTES = 2**20
"""Creating and syncing a file takes about as long as encoding this many bytes."""
_READ_BATCH_BYTES = 2**25

type TileIndex = tuple[int, int]
"""A chunk's index along `simulation` and along `realisation`."""


def format_chunk_key(array: zarr.Array, index: TileIndex) -> str:
    """Return the store key of the chunk `index` of `array`."""
    return f"{array.path}/c/{index[0]}/{index[1]}/0"


def choose_chunk_shape(capacity: int, feature_count: int, counts: np.ndarray) -> tuple[int, int, int]:
    """Return the chunk shape that stores the first results at the least cost in files and padding.

    Args:
        capacity: The length of the dimension `simulation`. A commit rewrites whole chunks, so they are small; a large
            capacity has larger ones, to limit the file count.
        feature_count: The length of a data vector.
        counts: (result,), the number of realisations of each result, in row order.
    """

    def make_shape(depth: int) -> tuple[int, int, int]:
        max_rows = _TARGET_CHUNK_BYTES // (8 * depth * feature_count)
        return max(1, min(max_rows, max(32, capacity // 256))), depth, feature_count

    def estimate_cost(shape: tuple[int, int, int]) -> float:
        block_depths = np.maximum.reduceat(counts, np.arange(0, len(counts), shape[0]))
        return np.ceil(block_depths / shape[1]).sum() * (_FILE_COST_BYTES + 8.0 * np.prod(shape))

    max_depth = int(counts.max())
    depths = [max_depth, *(2**power for power in range(max_depth.bit_length()) if counts.min() < max_depth)]
    return min(map(make_shape, depths), key=estimate_cost)


def group_rows_by_tile(chunk_shape: Sequence[int], rows: np.ndarray, counts: np.ndarray) -> dict[TileIndex, np.ndarray]:
    """Return, for each chunk that holds data of the ascending `rows`, the positions in `rows` of those that it holds.

    `counts` (row,) gives their numbers of realisations, and `chunk_shape` is that of the array.
    """
    length, depth, _ = chunk_shape
    blocks = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows // length)) + 1) if len(rows) else []
    return {
        (int(rows[block[0]]) // length, first // depth): block[counts[block] > first]
        for block in blocks
        for first in range(0, counts[block].max(), depth)
    }


def iter_realisations(array: zarr.Array, rows: np.ndarray, counts: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield (position in `rows`, index of the first realisation, (realisation, feature) view) for each stored part.

    `array` is `summary` or `fast`, `rows` are ascending, and `counts` (row,) gives their numbers of realisations.
    """
    length, depth, feature_count = array.chunks
    tiles = group_rows_by_tile(array.chunks, rows, counts)
    batch_size = max(1, _READ_BATCH_BYTES // (8 * length * depth * feature_count))
    for batch in itertools.batched(tiles, batch_size, strict=False):
        for index, tile in zip(
            batch, map_in_threads(lambda index: np.asarray(array.blocks[index]), batch), strict=True
        ):
            first = index[1] * depth
            for position in tiles[index].tolist():
                yield position, first, tile[rows[position] % length, : counts[position] - first]


def write_realisations(store: CheckedStore, array: zarr.Array, summaries: Mapping[int, np.ndarray]) -> None:
    """Write `summaries`, the (realisation, feature) values by row, to `array`, which belongs to `store`."""
    length, depth, feature_count = array.chunks
    rows = np.array(sorted(summaries))
    tiles = group_rows_by_tile(array.chunks, rows, np.array([len(summaries[row]) for row in rows]))
    indices = set(tiles)
    layer_count = -(-array.shape[1] // depth)
    for block in {block for block, _ in tiles if (block, layer_count - 1) not in tiles}:
        # An uncommitted result may have left deeper values, which plain xarray would show.
        names = store.backend.list_directory(f"{array.path}/c/{block}")
        indices |= {(block, int(name)) for name in names if name.isdecimal() and int(name) < layer_count}

    def write_tile(index: TileIndex) -> None:
        start, first = index[0] * length, index[1] * depth
        if format_chunk_key(array, index) in store.summary_chunks:
            tile = np.array(array.blocks[index])
        else:
            shape = min(length, array.shape[0] - start), min(depth, array.shape[1] - first), feature_count
            tile = np.full(shape, np.nan)
        for row in rows[slice(*np.searchsorted(rows, [start, start + length]))].tolist():
            values = summaries[row][first : first + depth]
            tile[row - start] = np.nan
            tile[row - start, : len(values)] = values
        array.blocks[index] = tile

    map_in_threads(write_tile, sorted(indices))
