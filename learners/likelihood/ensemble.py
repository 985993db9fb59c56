"""The ensemble of likelihoods of the summaries, as it is evaluated and stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from lensloop.learners.numerics.basis import Basis
from lensloop.learners.numerics.log_variance import evaluate_log_variance

if TYPE_CHECKING:
    from lensloop.learners.networks.network import Network

RESIDUAL_CLIP_SIGMA = 1e4
"""Residuals are clipped here, which keeps a network's arithmetic finite."""
BLOCK_POINT_COUNT = 1024
"""Points are evaluated in blocks whose basis functions fit in the processor's cache."""


@dataclass(frozen=True)
class Member:
    """A mean, a correlation, and a density of the whitened residuals: Student's t, or a network that beat it."""

    kind: str
    mean: np.ndarray
    """(term, summary)."""
    whitening: np.ndarray
    """(summary, summary), upper triangular."""
    degrees_of_freedom: float
    network: Network | None = None
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The network's."""
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The held-out loss during training, in nats."""
    gain: float = 0.0
    """How much the network lowers the held-out loss, in nats."""

    def compute_residual_loss(self, residuals: Any, condition: Any, xp: ModuleType = np) -> Any:
        """Compute the negative log density of whitened residuals.

        Args:
            residuals: (..., summary).
            condition: The network's input, (..., parameter), which broadcasts against the residuals.
            xp: `numpy` or `jax.numpy`.
        """
        shape, size = residuals.shape[:-1], residuals.shape[-1]
        if self.network is None:
            tail = self.degrees_of_freedom
            constant = math.lgamma(tail / 2) - math.lgamma((tail + size) / 2) + size / 2 * math.log(tail * math.pi)
            return constant + (tail + size) / 2 * xp.log1p(xp.vecdot(residuals, residuals) / tail)
        condition = xp.broadcast_to(condition, (*shape, condition.shape[-1])).reshape(-1, condition.shape[-1])
        residuals = xp.clip(residuals, -RESIDUAL_CLIP_SIGMA, RESIDUAL_CLIP_SIGMA).reshape(-1, size)
        compute_losses: Any = self.network.compute_losses if xp is np else self.network.trace_losses
        return xp.nan_to_num(compute_losses(self.weights, residuals, condition), nan=1e30, posinf=1e30).reshape(shape)


@dataclass(frozen=True)
class Prediction:
    """What an ensemble expects at some points."""

    means: Any
    """(member, ..., summary)."""
    noise_variance: Any
    """(..., summary)."""
    mean_variance: Any
    """(..., summary): of the error of the mean. It grows away from the simulations."""
    condition: Any
    """(..., parameter): the networks' input."""


@dataclass(frozen=True)
class Ensemble:
    """Members that share a basis and the size of the noise. Each is marginalised over the error of its mean."""

    basis: Basis
    zoom: np.ndarray
    """(parameter,). Networks see asinh(zoom · z), which resolves the posterior and compresses the prior's far ends."""
    log_variance: np.ndarray
    """(variance term, summary)."""
    mean_error: np.ndarray
    """(term, probe, summary): random draws of the error of the mean, whose squares sum to its variance."""
    members: Sequence[Member]

    @cached_property
    def _coefficients(self) -> np.ndarray:
        return np.hstack([*(m.mean for m in self.members), self.mean_error.reshape(len(self.mean_error), -1)])

    def predict(self, points: Any, xp: ModuleType = np) -> Prediction:
        """Predict the summaries.

        Args:
            points: (..., parameter), in learning coordinates.
            xp: `numpy` or `jax.numpy`.
        """
        shape, count = (*points.shape[:-1], self.log_variance.shape[1]), len(self.members)
        terms = self.basis.evaluate(points.reshape(-1, points.shape[-1]), xp)
        values = (terms @ self._coefficients).reshape(len(terms), -1, shape[-1])
        return Prediction(
            xp.moveaxis(values[:, :count], 1, 0).reshape(count, *shape),
            xp.exp(evaluate_log_variance(self.log_variance, terms, xp)).reshape(shape),
            xp.einsum("pks,pks->ps", values[:, count:], values[:, count:]).reshape(shape),
            xp.arcsinh((points - self.basis.centre) / self.basis.scale * self.zoom),
        )

    def whiten_residuals(self, index: int, prediction: Prediction, summaries: Any, xp: ModuleType = np) -> Any:
        """Compute one member's residuals, (..., summary), in units of their expected scatter.

        Args:
            index: Of the member.
            prediction: At some points.
            summaries: (..., summary), which broadcast against the points.
            xp: `numpy` or `jax.numpy`.
        """
        width = xp.sqrt(prediction.noise_variance + prediction.mean_variance)
        return (summaries - prediction.means[index]) / width @ self.members[index].whitening

    def compute_log_likelihoods(self, prediction: Prediction, summaries: Any, xp: ModuleType = np) -> Any:
        """Compute each member's ln p(summaries | point).

        Args:
            prediction: At some points.
            summaries: (member, ..., summary), which broadcast against the points.
            xp: `numpy` or `jax.numpy`.

        Returns:
            (member, ...).
        """
        log_width = xp.log(prediction.noise_variance + prediction.mean_variance).sum(-1) / 2
        values = []
        for index, member in enumerate(self.members):
            residuals = self.whiten_residuals(index, prediction, summaries[index], xp)
            loss = member.compute_residual_loss(residuals, prediction.condition, xp)
            values.append(np.log(np.diag(member.whitening)).sum() - log_width - loss)
        return xp.stack(values)


@dataclass(frozen=True)
class EnsembleLikelihood:
    """The likelihood of one observation: a mixture of the members."""

    ensemble: Ensemble
    log_weights: np.ndarray
    """(member,): the log of each one's weight in the mixture."""
    observed: np.ndarray
    """The observation's summaries, (member, summary)."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Compute each member's log likelihood: (point, parameter) to (member, point)."""
        blocks = np.split(points, np.arange(BLOCK_POINT_COUNT, len(points), BLOCK_POINT_COUNT))
        return np.hstack(
            [self.ensemble.compute_log_likelihoods(self.ensemble.predict(b), self.observed) for b in blocks]
        )

    def combine_members(self, log_likelihoods: np.ndarray) -> np.ndarray:
        """Compute the mixture's log likelihood.

        Args:
            log_likelihoods: (member, point).
        """
        return np.logaddexp.reduce(log_likelihoods + self.log_weights[:, None])

    def compute_shares(self, log_evidence: np.ndarray) -> np.ndarray:
        """Compute each member's share of the posterior.

        Args:
            log_evidence: (member,).
        """
        return special.softmax(self.log_weights + log_evidence)
