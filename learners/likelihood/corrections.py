"""Networks that replace the Student-t density of a member, where held-out rows show that they are better."""

from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.likelihood.baseline import Baseline
from lensloop.learners.likelihood.ensemble import RESIDUAL_CLIP_SIGMA, Member
from lensloop.learners.numerics.normality import measure_structure
from lensloop.learners.numerics.resampling import compute_mean_and_error
from lensloop.learners.settings import MEMBERS, Hyperparameters, resolve_component

if TYPE_CHECKING:
    from lensloop.learners.networks.network import Network

SIGNIFICANCE_THRESHOLD_SIGMA = 1.5
"""A network is kept if it improves the held-out loss by this many standard errors."""
MIN_GAIN_NATS = 0.25
"""Or by this many nats: a large gain has a large error too, from the rows that the baseline misses."""
NEGLIGIBLE_GAIN_NATS = 0.02
MAX_ROW_LOSS_NATS = 10.0
MIN_NETWORK_SEEDS = 72
"""With fewer independent simulations, a fold cannot tell a better network from a lucky one."""


def get_member_network(kind: str, summary_count: int, parameter_count: int, width: int) -> Network:
    """Return the compiled network of a kind of member.

    Args:
        kind: A key of `MEMBERS`, or `package.module:name`.
        summary_count: The length of a residual.
        parameter_count: The length of the condition.
        width: Hidden units in each layer.
    """
    # JAX takes seconds to load and compile, and a Gaussian problem never needs it.
    from lensloop.learners.networks.densities import compute_negative_log_likelihood
    from lensloop.learners.networks.network import get_network

    build = resolve_component(kind, MEMBERS)
    return get_network(build, compute_negative_log_likelihood, summary_count, parameter_count, width)


@dataclass(frozen=True)
class MemberTrainer:
    """Trains the network of each member on all folds but its own."""

    training: TrainingSet
    summaries: np.ndarray
    """Cross-fitted, (row, summary)."""
    baseline: Baseline
    settings: Hyperparameters

    @cached_property
    def is_needed(self) -> bool:
        """Whether the residuals hold anything that a network could learn."""
        training, noise = self.training, self.baseline.noise
        if training.groups.seed_count < MIN_NETWORK_SEEDS:
            return False
        condition = self.baseline.ensemble.predict(training.row_points).condition
        seeds = training.expand_to_rows(training.groups.seed)
        return any(astuple(measure_structure(noise.residuals, condition, noise.weights, seeds)))

    def train_member(self, fold: int, rng: np.random.Generator, start: Member | None = None) -> Member:
        """Train one member's network, if it is needed or is the user's own.

        Args:
            fold: The member's index, and the fold that it holds out.
            rng: For the initial weights and the batches.
            start: A member whose network's weights training starts from.

        Returns:
            That member of `baseline.validation`, with its loss, and with the network if that is better.
        """
        training, validation, row_weights = self.training, self.baseline.validation, self.baseline.noise.weights
        member, prediction = validation.members[fold], validation.predict(training.row_points)
        residuals = validation.whiten_residuals(fold, prediction, self.summaries)
        residuals, condition = np.clip(residuals, -RESIDUAL_CLIP_SIGMA, RESIDUAL_CLIP_SIGMA), prediction.condition
        is_held_out = training.expand_to_rows(training.fold == fold)
        baseline_losses = member.compute_residual_loss(residuals[is_held_out], condition[is_held_out])
        start_weights = start.weights if start and start.network else None
        if not (self.is_needed or ":" in member.kind or start_weights is not None):
            return replace(member, history=np.array([np.average(baseline_losses, weights=row_weights[is_held_out])]))

        from lensloop.learners.networks.network import TrainingRows, TrainingSchedule

        settings = self.settings
        network = get_member_network(member.kind, residuals.shape[1], condition.shape[1], settings.width)
        schedule = TrainingSchedule(plateau_gain=MIN_GAIN_NATS, max_row_loss_increase=MAX_ROW_LOSS_NATS)
        rows = TrainingRows(residuals, condition, row_weights, is_held_out)
        trained = network.train(rows, settings.learning_rate, settings.weight_decay, rng, schedule, start_weights)
        gains = np.zeros((len(is_held_out), 1))
        losses = network.compute_losses(trained.weights, residuals[is_held_out], condition[is_held_out])
        gains[is_held_out, 0] = np.fmax(baseline_losses - losses, -MAX_ROW_LOSS_NATS)
        in_fold, weights = training.fold == fold, np.bincount(training.owner, row_weights)
        gain, error = compute_mean_and_error(training.average_rows(gains)[in_fold, 0], weights[in_fold])
        # The best of many checkpoints always looks a little better than the start, and is mostly noise.
        if gain <= np.clip(SIGNIFICANCE_THRESHOLD_SIGMA * error, NEGLIGIBLE_GAIN_NATS, MIN_GAIN_NATS):
            return replace(member, history=trained.history)
        return replace(member, network=network, weights=trained.weights, history=trained.history, gain=gain)
