"""The interface of a compressor. Users' compressors rely on the names in docs/extending.md."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lensloop.learners.data.emulator import Emulator
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.settings import Hyperparameters


@dataclass(frozen=True)
class CompressorInput:
    """The input for fitting the compressor of one fold."""

    training: TrainingSet
    rows: np.ndarray
    """(row,) of bool: the rows of `training.data` that may be used. Using others makes the posterior too narrow."""
    emulator: Emulator
    """Fitted to `rows` only."""
    settings: Hyperparameters
    rng: np.random.Generator

    @property
    def parameter_count(self) -> int:
        """Number of inferred parameters."""
        return self.training.points.shape[1]

    @property
    def size(self) -> int:
        """The suggested number of summaries."""
        return min(self.parameter_count + self.settings.spare_summaries, self.training.data.shape[1])


class FittedCompressor(Protocol):
    """A map from standardised data vectors to summaries."""

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Return the summaries, (row, summary).

        Args:
            data: Standardised data vectors, (row, feature).
        """

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, by name. Their shapes must be equal in every fold."""


class CompressorFactory(Protocol):
    """A function that fits a compressor."""

    def __call__(self, inputs: CompressorInput) -> FittedCompressor:
        """Return the compressor of one fold.

        Args:
            inputs: The training rows and emulator of that fold.
        """
