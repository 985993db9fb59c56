"""The thread limit of a simulation, and a deterministic parallel loop."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import ducc0

_CHUNK_COUNT = 64


def get_thread_count() -> int:
    """Return the number of CPUs available to this process, or OMP_NUM_THREADS if that is lower."""
    return min(ducc0.misc.thread_pool_size(), os.process_cpu_count() or 1)


def run_parallel(
    kernel: Callable[..., None], item_count: int, *arguments: object, chunk_count: int = _CHUNK_COUNT
) -> None:
    """Call `kernel(start, stop, *arguments)` on chunks of a range, in a thread pool.

    Args:
        kernel: A function that releases the GIL.
        item_count: Length of the range.
        *arguments: Passed to every call.
        chunk_count: Number of chunks. The default is independent of the thread count, because a vectorised loop may
            round its last items differently.
    """
    spans = list(itertools.pairwise(sorted({item_count * chunk // chunk_count for chunk in range(chunk_count + 1)})))
    if get_thread_count() == 1:
        for span in spans:
            kernel(*span, *arguments)
        return
    with ThreadPoolExecutor(get_thread_count()) as pool:
        list(pool.map(lambda span: kernel(*span, *arguments), spans))
