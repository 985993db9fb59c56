"""The interfaces that built-in and user-defined summaries implement."""

from typing import Protocol

import numpy as np

from lensloop.simulators.kaiser_squires import Modes
from lensloop.simulators.settings import Weighting


class Summary(Protocol):
    """A statistic of one shear map, on a flat patch or the sphere.

    Its constructor receives the survey, and raises `SimulatorError` for a geometry or a setting that it cannot support.

    Attributes:
        names: One label for each feature. A built-in summary's labels start with its registered name and "/".
        weighting: The pixel weights that are applied before the Kaiser–Squires transform.
        ell_max: Highest multipole that it uses, (bin,). A simulated sky must resolve it.
    """

    names: tuple[str, ...]
    weighting: Weighting
    ell_max: np.ndarray

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the (feature,) vector of `modes`, which contain all redshift bins and must not be modified."""


class NetworkSummary(Summary, Protocol):
    """A summary that also provides the input maps of the map network.

    Attributes:
        shape: Shape of one bin's input map.
        symmetries: The (y stride, x stride, transposed) operations that the network may augment its data with.
        example_tile_count: If the map is a column of square tiles, how many make a training example; otherwise None.
    """

    shape: tuple[int, ...]
    symmetries: list[tuple[int, int, bool]]
    example_tile_count: int | None

    def make_input(self, modes: Modes) -> np.ndarray:
        """Return the network input (bin, *shape) of `modes`. It is linear in the shear."""

    def sample_noise(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `sample_count` noise-only inputs, (sample, bin, *shape), drawn from `rng`."""
