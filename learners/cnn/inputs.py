"""The input of the map network. Imports only NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Maps:
    """Maps of shape (bin, y, x), scaled to a noise rms near 1. The sequences follow the rows of `Simulations`."""

    clean: Sequence[np.ndarray]
    """Each simulation's masked noiseless patches, (patch, bin, y, x), for training. Empty for a failed simulation."""
    noisy: Sequence[np.ndarray]
    """Each simulation's realisations, (realisation, bin, y, x), with the noise that its data vectors have."""
    observed: np.ndarray
    """(bin, y, x)."""
    noise: Callable[[int, np.random.Generator], np.ndarray]
    """`noise(count, rng)` draws independent noise maps, (count, bin, y, x)."""
    symmetries: Sequence[tuple[int, int, bool]]
    """Symmetries of the mask: the slice steps along y and x, each ±1, and whether the map is transposed first."""
    example_tile_count: int | None = None
    """On the sphere a map is a column of square tiles, and a training example has this many. None on a flat patch."""
