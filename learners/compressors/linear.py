"""Linear compression."""

from dataclasses import dataclass

import numpy as np

from lensloop.learners.compressors.protocol import CompressorInput


@dataclass(frozen=True)
class Projection:
    """A linear compressor."""

    matrix: np.ndarray
    """(feature, summary)."""

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Return the summaries, (row, summary).

        Args:
            data: Standardised data vectors, (row, feature).
        """
        return data @ self.matrix

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, by name."""
        return {"matrix": self.matrix}


def fit_identity(inputs: CompressorInput) -> Projection:
    """Return the identity projection, which keeps every feature.

    Args:
        inputs: The training rows and emulator of one fold.
    """
    return Projection(np.eye(inputs.training.data.shape[1]))


def fit_score(inputs: CompressorInput) -> Projection:
    """Project on the whitened directions in which the mean varies most near the posterior.

    For a linear mean they span the MOPED vectors C⁻¹ ∂μ/∂θ (Heavens, Jimenez & Lahav 2000).

    Args:
        inputs: The training rows and emulator of one fold.
    """
    return Projection(inputs.emulator.whitening[:, : inputs.size])
