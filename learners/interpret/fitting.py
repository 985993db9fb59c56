"""Cross-validated flow fits to one distribution."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lensloop.learners.interpret.differences import Differences, estimate_mean_and_variance
from lensloop.learners.interpret.flows import Flow, Whitening
from lensloop.learners.interpret.samples import BLOCK_COUNT, Samples
from lensloop.learners.numerics import compilation

FOLD_COUNT = 4
INITIAL_MEAN_OFFSET = 0.8
TRAINING_DRAWS = 150_000
HELD_OUT_DRAWS = 40_000


@dataclass(frozen=True)
class FoldFit:
    whiten: Whitening
    flow: Flow
    log_densities: np.ndarray
    """(draw,): the flow's log density at held-out draws, in whitened coordinates."""
    blocks: np.ndarray
    """(chain, draw): the source block indices of the held-out draws."""
    is_gaussian: bool
    """Whether a Gaussian has replaced the trained flow."""


def generate_cross_validated_fits(
    source: Differences, component_count: int, rng: np.random.Generator
) -> Iterator[list[FoldFit]]:
    """Yield lists of FOLD_COUNT fits indefinitely. Within a list, each row of the chains is held out once.

    Args:
        source: The distribution to fit.
        component_count: Gaussian components of the latent distribution; 0 selects a standard normal.
        rng: Random generator for folds, draws and initial weights.
    """
    compilation.configure_jax()
    # Noise in the shared whitening does not average out over flows, so its seed is fixed.
    whiten = Whitening.fit(
        Samples.from_unweighted(source.draw_samples(2 * TRAINING_DRAWS, np.random.default_rng(0)).values)
    )
    dimension = len(whiten.centre)
    while True:
        fits = []
        for held_out_blocks in rng.permutation(BLOCK_COUNT).reshape(FOLD_COUNT, -1):
            training = whiten(
                source.draw_samples(TRAINING_DRAWS, rng, np.setdiff1d(np.arange(BLOCK_COUNT), held_out_blocks)).values
            )
            held_out = source.draw_samples(HELD_OUT_DRAWS, rng, held_out_blocks)
            points = whiten(held_out.values)
            flow = Flow.initialise(dimension, component_count, INITIAL_MEAN_OFFSET, rng).train(training, points, rng)
            log_densities, gaussian_log_densities = (
                flow.compute_log_density(points),
                -(np.square(points).sum(1) + dimension * np.log(2 * np.pi)) / 2,
            )
            # A flow with no significant gain over a Gaussian only adds noise, which is largest in the tails.
            gain, variance = estimate_mean_and_variance(
                np.maximum(log_densities - gaussian_log_densities, -1e3), held_out.blocks
            )
            if is_gaussian := not gain > np.sqrt(variance):
                flow, log_densities = Flow.initialise(dimension, component_count, 0.0, rng), gaussian_log_densities
            fits.append(FoldFit(whiten, flow, log_densities, held_out.blocks, is_gaussian))
        yield fits
