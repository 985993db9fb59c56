"""Samples of the difference between two sets of parameters, in folds that share no row of either chain."""

from dataclasses import dataclass

import numpy as np

from lensloop.learners.interpret.samples import BLOCK_COUNT, Samples
from lensloop.learners.numerics.resampling import resample_systematic


@dataclass(frozen=True)
class DifferenceSamples:
    values: np.ndarray
    """(draw, parameter), equally weighted."""
    blocks: np.ndarray
    """(chain, draw): the source block index in each chain."""


def estimate_mean_and_variance(scores: np.ndarray, blocks: np.ndarray) -> tuple[float, float]:
    """Return the mean score, and its variance due to the chains' finite length (Hoeffding 1948).

    Args:
        scores: (draw,), a function of each difference sample.
        blocks: (chain, draw), the source block index in each chain.
    """
    terms = (scores - scores.mean()) / len(scores)
    variance = sum(np.square(np.bincount(chain_blocks, terms)).sum() for chain_blocks in blocks)
    # Each chain's sum includes the variance of independent draws, which must count once.
    independent_variance = np.square(terms).sum()
    return float(scores.mean()), float(max(variance - (len(blocks) - 1) * independent_variance, independent_variance))


@dataclass(frozen=True)
class Differences:
    """`first` − `second` for independent chains. With no `second`, `first` holds the differences themselves."""

    first: Samples
    second: Samples | None = None

    @property
    def chains(self) -> list[Samples]:
        return [self.first] if self.second is None else [self.first, self.second]

    @property
    def mean(self) -> np.ndarray:
        return self.first.mean - (0 if self.second is None else self.second.mean)

    @property
    def covariance(self) -> np.ndarray:
        return np.sum([chain.covariance for chain in self.chains], axis=0)

    @property
    def effective_size(self) -> float:
        """The chains' effective sample sizes, as a harmonic mean weighted by their variances along the shift."""
        std = np.sqrt(np.diag(self.covariance))
        direction = np.linalg.solve(self.covariance / np.outer(std, std), self.mean / std) / std
        variance_fractions = np.array([direction @ chain.covariance @ direction for chain in self.chains]) + 1e-300
        return float(1 / np.average([1 / chain.effective_size for chain in self.chains], weights=variance_fractions))

    def draw_samples(self, count: int, rng: np.random.Generator, blocks: np.ndarray | None = None) -> DifferenceSamples:
        """Return equally weighted differences of random row pairs.

        Args:
            count: Number of differences.
            rng: Random generator.
            blocks: Block indices to draw from. By default, all.
        """
        values, block_indices = np.zeros((count, len(self.mean))), []
        for sign, chain in zip((1, -1), self.chains, strict=False):
            allowed = np.flatnonzero(np.isin(chain.block_indices, np.arange(BLOCK_COUNT) if blocks is None else blocks))
            rows = allowed[resample_systematic(chain.weights[allowed], count, rng)]
            values += sign * chain.values[rows]
            block_indices.append(chain.block_indices[rows])
        return DifferenceSamples(values, np.array(block_indices, np.uint8))
