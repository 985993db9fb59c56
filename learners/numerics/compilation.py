"""JAX configuration for results that do not depend on the core count, with one compilation per function."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import platformdirs

BLOCK_ROW_COUNT = 512


def configure_jax() -> None:
    """Set JAX's threads, GPU allocation and compilation cache, unless the user has. Call before any computation."""
    # The networks are too small to benefit from threads, which would also change the order of summation.
    os.environ.setdefault("PJRT_NPROC", "1")
    # Simulators may share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("lensloop") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def apply_in_blocks(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Apply a compiled row-wise function in padded blocks of `BLOCK_ROW_COUNT` rows, which avoids recompilation.

    Args:
        function: Maps one block of each array to one result per row.
        *arrays: Arrays with the same non-zero length, (row, ...).

    Returns:
        The results, (row, ...).
    """
    row_count = len(arrays[0])
    results = [
        function(*(array.take(np.arange(start, start + BLOCK_ROW_COUNT), axis=0, mode="clip") for array in arrays))
        for start in range(0, row_count, BLOCK_ROW_COUNT)
    ]
    return np.concatenate(results)[:row_count]
