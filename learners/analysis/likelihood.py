"""A stored round's likelihood, as a function of the user's parameters and of any data vector."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lensloop.learners.analysis.region import Region
from lensloop.learners.errors import LearnerError
from lensloop.learners.likelihood.ensemble import BLOCK_POINT_COUNT, EnsembleLikelihood
from lensloop.learners.posterior.held_out import HeldOutSet
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.records import Record
from lensloop.learners.serialization import RestoredFit, restore_fit, restore_likelihood

logger = logging.getLogger("lensloop")

NO_HELD_OUT_MESSAGE = (
    "an earlier release fitted this round, and stored no held-out simulations; fit it again with `lensloop resume`"
)


@dataclass(frozen=True)
class WrappedLikelihood(EnsembleLikelihood):
    """A likelihood for the samplers, whose members' log values come from `evaluate`."""

    evaluate: Callable[[np.ndarray], np.ndarray]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Compute each member's log likelihood: (point, parameter) to (member, point)."""
        return self.evaluate(points)


class Likelihood:
    """ln p(summaries of a data vector | parameters), normalised in the summaries.

    Args:
        fitted_space: The parameters and priors under which `record` was fitted.
        record: A round with a fit.
        observed: Its observed data vector, (feature,).
        space: The parameters to expose, if some are fixed or have narrower priors than in `fitted_space`.
    """

    def __init__(
        self, fitted_space: ParameterSpace, record: Record, observed: np.ndarray, space: ParameterSpace | None = None
    ) -> None:
        self.space, self._fitted_coordinates = space or fitted_space, Coordinates(fitted_space)
        self._record, self._observed, self._mixture = record, observed, restore_likelihood(record)
        self._last_compression: tuple[np.ndarray, np.ndarray] | None = None

    def __repr__(self) -> str:
        return f"<Likelihood of {self._mixture.observed.shape[1]} summaries, given {', '.join(self.names)}>"

    @property
    def names(self) -> tuple[str, ...]:
        """The inferred parameters: the columns of `theta`."""
        return self.space.inferred

    def log_prob(self, theta: ArrayLike | Mapping[str, ArrayLike], data: ArrayLike | None = None) -> Any:
        """Return the log likelihood. It is −inf outside the prior, where nothing was simulated.

        Args:
            theta: (..., parameter), with the columns of `names`; or the values of each by name.
            data: A data vector, (feature,), or (..., feature), whose leading axes broadcast with those of `theta`. By
                default the observation. A warning is logged if `is_outside(data)`.

        Returns:
            An array with the broadcast leading shape.
        """
        parameters, summaries = self._convert_theta(theta, np), self._compress_cached(data)
        try:
            shape = np.broadcast_shapes(parameters.shape[:-1], summaries.shape[:-2])
        except ValueError:
            raise LearnerError(
                f"theta has shape {parameters.shape}, and data {np.asarray(data).shape}; "
                "expected leading axes that broadcast"
            ) from None
        parameters = np.broadcast_to(parameters, (*shape, len(self.names))).reshape(-1, len(self.names))
        vectors = summaries.reshape(-1, *summaries.shape[-2:])
        vector_indices = np.broadcast_to(np.arange(len(vectors)).reshape(summaries.shape[:-2]), shape).ravel()
        result = np.empty(len(parameters))
        for start in range(0, len(result), BLOCK_POINT_COUNT):
            block = slice(start, start + BLOCK_POINT_COUNT)
            result[block] = self._evaluate_mixture(parameters[block], vectors[vector_indices[block]], np)
        return result.reshape(shape)[()]

    def jax_log_prob(self, theta: Any, data: ArrayLike | None = None) -> Any:
        """Compute `log_prob` in JAX, so that it can be compiled, vectorised and differentiated in `theta`.

        Args:
            theta: (..., parameter), with the columns of `names`; or the values of each by name. It may be traced.
            data: One data vector, (feature,), which may not be traced. By default the observation.
        """
        import jax
        import jax.numpy as jnp

        if data is not None and np.ndim(data) > 1:
            raise LearnerError(f"data has shape {np.shape(data)}; expected one vector, since it is not traced")
        with jax.ensure_compile_time_eval():  # A neural compressor must not become part of the caller's trace.
            summaries = self._compress_cached(data)
        parameters = self._convert_theta(theta, jnp)
        values = self._evaluate_mixture(parameters.reshape(-1, len(self.names)), summaries[None], jnp)
        return values.reshape(parameters.shape[:-1])

    def compress(self, data: ArrayLike | None = None) -> np.ndarray:
        """Return the summaries whose density `log_prob` gives, (..., summary).

        Args:
            data: (..., feature). By default the observation.
        """
        return self._compress_by_member(data).mean(-2)

    def is_outside(self, data: ArrayLike | None = None) -> Any:
        """Return whether each vector lies outside the region for which the likelihood was trained: (...) of bool.

        It does if its summaries are beyond those of the simulations near the posterior, or if a feature is beyond the
        range of all simulations by more than the width of that range.

        Args:
            data: (..., feature). By default the observation.
        """
        summaries = self.compress(data)
        is_outside = ~self._summary_region.contains(summaries.reshape(-1, summaries.shape[-1]))
        if data is not None:
            low, high = self.held_out.feature_range
            values = self._fit.standardiser(np.asarray(data, float).reshape(len(is_outside), -1))
            is_outside |= np.any(abs(values - (low + high) / 2) > 1.5 * (high - low), axis=1)
        return is_outside.reshape(summaries.shape[:-1])[()]

    @property
    def has_held_out(self) -> bool:
        """False for a round of release 0.1.0, which stored no held-out simulations."""
        return "held_out_rows" in self._record.arrays

    @cached_property
    def held_out(self) -> HeldOutSet:
        """The simulations by which the fit is judged."""
        if not self.has_held_out:
            raise LearnerError(NO_HELD_OUT_MESSAGE)
        return HeldOutSet.from_record(self._record, self._mixture.ensemble)

    def compute_outside_mass(self, parameters: np.ndarray) -> float:
        """Return the fraction of samples that lie outside the region of the simulations near the fitted posterior.

        Args:
            parameters: (sample, parameter), with the columns of `names`.
        """
        return float(np.mean(~Region.from_sample(self.held_out.points).contains(self._to_fitted_points(parameters))))

    def bind_data(self, data: np.ndarray | None = None) -> EnsembleLikelihood:
        """Return the members' likelihoods of one vector, as functions of the learning coordinates of `space`.

        Args:
            data: (feature,). By default the observation.
        """
        return self._bind_summaries(self._compress_by_member(data))

    def iter_bound_data(self, vectors: np.ndarray) -> Iterator[EnsembleLikelihood]:
        """Yield `bind_data` of each vector, after compressing all together.

        Args:
            vectors: (row, feature).
        """
        return map(self._bind_summaries, self._compress_by_member(vectors))

    def _bind_summaries(self, summaries: np.ndarray) -> EnsembleLikelihood:
        mixture, coordinates = replace(self._mixture, observed=summaries), Coordinates(self.space)
        if self.space.entries == self._fitted_coordinates.space.entries:
            return mixture
        return WrappedLikelihood(
            mixture.ensemble,
            mixture.log_weights,
            summaries,
            lambda points: mixture(self._to_fitted_points(coordinates.to_parameters(points))),
        )

    @cached_property
    def _fit(self) -> RestoredFit:
        return restore_fit(self._fitted_coordinates.space, self._record, self._observed)

    @cached_property
    def _summary_region(self) -> Region:
        return Region.from_sample(self.held_out.summaries)

    def _compress_by_member(self, data: ArrayLike | None) -> np.ndarray:
        """Return the summaries that each member models, (..., member, summary)."""
        if data is None:
            return self._mixture.observed
        vectors = np.atleast_1d(np.asarray(data, float))
        if "cnn" in self._record.attrs and vectors.shape[-1] != self._fit.feature_count:
            raise LearnerError(
                'data has no map, which the summary "cnn" needs; use the observation or the held-out simulations'
            )
        summaries = self._fit.compress(vectors.reshape(-1, vectors.shape[-1])).swapaxes(0, 1)
        return summaries.reshape(*vectors.shape[:-1], *summaries.shape[1:])

    def _compress_cached(self, data: ArrayLike | None) -> np.ndarray:
        """Compress `data` and warn about it once, however often a sampler passes it."""
        if data is None:
            return self._mixture.observed
        vectors = np.array(data, float)
        if self._last_compression is None or not np.array_equal(self._last_compression[0], vectors):
            summaries = self._compress_by_member(vectors)
            if not self.has_held_out:
                logger.warning("data may lie outside the trained region, which is unknown: %s", NO_HELD_OUT_MESSAGE)
            elif np.any(is_outside := self.is_outside(vectors)):
                logger.warning(
                    "data: %d of %d vectors lie outside the region for which the likelihood was trained, so it is "
                    "extrapolated; run with such a vector as the observation to simulate there",
                    np.sum(is_outside),
                    np.size(is_outside),
                )
            self._last_compression = vectors, summaries
        return self._last_compression[1]

    def _convert_theta(self, theta: Any, xp: ModuleType) -> Any:
        if isinstance(theta, Mapping):
            if missing := [name for name in self.names if name not in theta]:
                raise LearnerError(f"theta has no {missing[0]}; expected values of {', '.join(self.names)}")
            theta = xp.stack(xp.broadcast_arrays(*(xp.asarray(theta[name], float) for name in self.names)), axis=-1)
        parameters = xp.asarray(theta, float)
        if parameters.shape[-1:] != (len(self.names),):
            raise LearnerError(
                f"theta has shape {parameters.shape}; expected (point, {len(self.names)}), "
                f"with the columns {', '.join(self.names)}"
            )
        return parameters

    def _to_fitted_points(self, parameters: Any, xp: ModuleType = np) -> Any:
        """Insert the fixed values into `parameters`, (point, parameter), and convert to the fit's coordinates."""
        columns = [
            parameters[:, self.names.index(name)]
            if name in self.names
            else xp.full(len(parameters), self.space.fixed[name])
            for name in self._fitted_coordinates.space.inferred
        ]
        return self._fitted_coordinates.to_points(xp.stack(columns, axis=1), xp)

    def _evaluate_mixture(self, parameters: Any, summaries: np.ndarray, xp: ModuleType) -> Any:
        """Evaluate (point, parameter) and (point or 1, member, summary): (point,)."""
        ensemble = self._mixture.ensemble
        with np.errstate(invalid="ignore"):
            is_allowed = self.space.is_in_support(parameters, xp)
        # A substitute for each point outside the prior keeps NaN out of the values and of the gradients.
        centre = np.array([np.mean(self.space.ranges[name]) for name in self.names])
        points = self._to_fitted_points(xp.where(is_allowed[:, None], parameters, centre), xp)
        values = ensemble.compute_log_likelihoods(ensemble.predict(points, xp), summaries.swapaxes(0, 1), xp)
        values = values + self._mixture.log_weights[:, None]
        peak = values.max(0)
        return xp.where(is_allowed, peak + xp.log(xp.exp(values - peak).sum(0)), -np.inf)
