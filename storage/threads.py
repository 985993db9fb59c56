"""Concurrent file operations."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

_THREAD_COUNT = 16


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function` of each of `items`, in order. The calls run in threads, so that their I/O waits overlap."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return list(executor.map(function, items))
