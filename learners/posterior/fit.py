"""From simulations to a posterior: compress, train the ensemble, and find where its likelihood peaks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.likelihood.context import LearnedModel, TrainingContext, is_better_model
from lensloop.learners.likelihood.ensemble import EnsembleLikelihood
from lensloop.learners.likelihood.selection import ContrastiveValidationSet
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.posterior.estimate import PosteriorEstimate
from lensloop.learners.posterior.grid import compute_grid_posterior
from lensloop.learners.posterior.sampler import sample_posterior
from lensloop.learners.priors.coordinates import Coordinates

RESOLUTION = {False: (96, 1.2, 2000), True: (192, 0.45, 10_240)}
"""Cells an axis, the roughness that they may have, and samples a member: during the run, and for its last fit."""
MIN_CHECKED_COUNT = 32


@dataclass(frozen=True)
class Fit:
    """A learned likelihood, and the posterior of the observation."""

    context: TrainingContext
    model: LearnedModel
    scores: dict[str, float]
    """Each candidate compressor's held-out score, in nats."""
    likelihood: EnsembleLikelihood
    estimate: PosteriorEstimate
    cheap_gain: float | None
    """What the cheap simulations add to the held-out score, in nats. None where they are not used."""

    @property
    def coordinates(self) -> Coordinates:
        """The learning coordinates."""
        return self.context.coordinates

    @property
    def training(self) -> TrainingSet:
        """The expensive simulations."""
        return self.context.training

    @cached_property
    def shares(self) -> np.ndarray:
        """(member,): each one's share of the posterior."""
        return self.likelihood.compute_shares(self.estimate.log_evidence)

    @cached_property
    def sample_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The member and the index of each sample of the posterior, in random order."""
        weights, draw_count = self.shares, self.estimate.samples.shape[1]
        member = resample_systematic(weights, int(draw_count / weights.max()), np.random.default_rng(0))
        index = np.cumsum(member[:, None] == np.arange(len(weights)), axis=0)[np.arange(len(member)), member]
        return member, index % draw_count

    @cached_property
    def samples(self) -> np.ndarray:
        """Of the posterior, in learning coordinates: (sample, parameter)."""
        return self.estimate.samples[self.sample_indices]

    @cached_property
    def posterior_gaussian(self) -> GaussianApproximation:
        """The posterior's mean and covariance."""
        return GaussianApproximation.from_points(self.samples)

    @cached_property
    def nearest_indices(self) -> np.ndarray:
        """The independent simulations by which the fit is judged, nearest first. It makes no claim far away."""
        order = self.training.list_independent(self.posterior_gaussian.compute_distance(self.training.points))
        return order[: max(MIN_CHECKED_COUNT, np.count_nonzero(self.training.weight[order] > 0.5))]


def fit_posterior(context: TrainingContext, compressor: str | None, is_final: bool, rng: np.random.Generator) -> Fit:
    """Learn the likelihood, and compute the posterior.

    Args:
        context: The simulations.
        compressor: The name of the compressor, or None to select the best.
        is_final: Whether to use the finer resolution.
        rng: For training and sampling.
    """
    coordinates, training, cheap_gain = context.coordinates, context.training, None
    model, scores = context.select_model(compressor, rng)
    if context.cheap:
        cheap, cheap_scores = context.cheap.select_model(compressor, rng)
        assisted = context.correct_cheap_model(cheap, rng)
        validation_set = ContrastiveValidationSet.draw_samples(training, coordinates, rng)
        plain_scores, assisted_scores = (each.compute_scores(validation_set) for each in (model, assisted))
        # A few dozen rows measure a gain poorly, and a close call mostly favours the model that has seen more.
        if not is_better_model(plain_scores, assisted_scores):
            model, scores, cheap_gain = assisted, cheap_scores, float(np.mean(assisted_scores - plain_scores))
    ensemble, observed = model.ensemble, training.standardiser(context.task.observed[None])
    summaries = np.tile(model.cross_fit.compressors.compress_by_fold(observed).mean(0), (len(ensemble.members), 1))
    # Weights ∝ exp(−held-out loss), as in Alsing et al. 2019.
    likelihood = EnsembleLikelihood(ensemble, special.log_softmax([m.gain for m in ensemble.members]), summaries)
    cell_count, max_roughness, draw_count = RESOLUTION[is_final]
    estimate = None
    if len(coordinates.axes) <= 2:
        estimate = compute_grid_posterior(likelihood, coordinates, cell_count, max_roughness, draw_count, rng)
    estimate = estimate or sample_posterior(likelihood, coordinates, draw_count, is_final, rng)
    return Fit(context, model, scores, likelihood, estimate, cheap_gain)
