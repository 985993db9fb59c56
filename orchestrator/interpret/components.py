"""The parameter combinations that a posterior constrains, relative to its prior."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.learners.interpret.components import Components, compute_covariant_components
from lensloop.learners.interpret.samples import Samples
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.selection import require_independent_parameters, select_parameters
from lensloop.orchestrator.interpret.sources import SourceLike, is_store, load_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lensloop.learners.interpret.geometry import FisherMetric


@dataclass(frozen=True)
class Constraints:
    """The linear components. The local metric and the non-linear components train flows on first access."""

    params: list[str]
    logarithmic: np.ndarray
    """(parameter,): whether its coordinate is its logarithm."""
    linear: Components
    chains: dict[str, dict[str, Any]]
    """The report of each source: `posterior` and `prior`."""
    warnings: list[str]
    labels: list[str] = field(repr=False)
    posterior: Samples = field(repr=False)
    prior: Samples = field(repr=False)
    """`posterior` and `prior` hold the logarithms of the parameters that `logarithmic` marks."""
    seed: int = 0

    def metric(self, points: Any) -> np.ndarray:
        """Return the posterior's Fisher metric in the parameters, (..., parameter, parameter).

        Args:
            points: Parameter values, (..., parameter).
        """
        points = np.asarray(points, float)
        if points.shape[-1:] != self.logarithmic.shape or (points[..., self.logarithmic] <= 0).any():
            raise InputError(f"a point must have a value for each of {', '.join(self.params)}, inside the prior")
        rows = points.reshape(-1, len(self.params))
        gradients = 1 / np.where(self.logarithmic, rows, 1)
        metric = (
            self._posterior_metric(_convert_to_coordinates(rows, self.logarithmic))
            * gradients[:, :, None]
            * gradients[:, None, :]
        )
        return metric.reshape(*points.shape, -1)

    @cached_property
    def curves(self) -> np.ndarray:
        """The non-linear components, (component, point, parameter). Points outside the samples' range are NaN."""
        from lensloop.learners.interpret.geometry import FisherMetric, trace_nonlinear_components

        prior = FisherMetric(self.prior, np.random.default_rng([self.seed, 1]))
        return self._convert_to_parameters(trace_nonlinear_components(self._posterior_metric, prior, self.posterior))

    def to_json(self, *, nonlinear: bool = False) -> dict[str, Any]:
        """Return the output of `lensloop components --json`.

        Args:
            nonlinear: Include the local metric and the non-linear components, which trains flows.
        """
        result = {
            "params": self.params,
            "logarithmic": self._index_by_name(self.logarithmic),
            "pivots": self._index_by_name(self._convert_to_parameters(self.posterior.mean)),
            "components": [self._serialise_component(index) for index in range(len(self.params))],
            "chains": self.chains,
            "warnings": self.warnings,
        }
        if nonlinear:
            centre = self.curves[0, self.curves.shape[1] // 2]
            curves = [self._index_by_name(curve[np.isfinite(curve[:, 0])].T) for curve in self.curves]
            result["local"] = {
                "at": self._index_by_name(centre),
                "metric": self.metric(centre).tolist(),
                "curves": curves,
            }
        return result

    def lines(self, *, nonlinear: bool = False) -> list[str]:
        """Return the text output of `lensloop components`.

        Args:
            nonlinear: Include the local metric and the non-linear components, which trains flows.
        """
        from lensloop.orchestrator.interpret.result_text import format_component_lines

        return format_component_lines(self.to_json(nonlinear=nonlinear))

    def figure(self) -> Figure:
        """Return a corner plot of the posterior with the non-linear components."""
        from lensloop.orchestrator.interpret.figures import plot_components

        samples = self.posterior.replace_values(self._convert_to_parameters(self.posterior.values))
        return plot_components(samples, self.labels, self.curves)

    @cached_property
    def _posterior_metric(self) -> FisherMetric:
        from lensloop.learners.interpret.geometry import FisherMetric

        return FisherMetric(self.posterior, np.random.default_rng([self.seed, 0]))

    def _serialise_component(self, index: int) -> dict[str, Any]:
        linear, exponents = self.linear, self.linear.exponents[index]
        return {
            "exponents": self._index_by_name(exponents),
            "exponent_errors": self._index_by_name(linear.exponent_errors[index]),
            "width": float(np.sqrt(exponents @ self.posterior.covariance @ exponents)),
            "improvement": float(linear.eigenvalues[index]),
            "improvement_error": float(linear.eigenvalue_errors[index]),
            "contributions": self._index_by_name(linear.contributions[index]),
        }

    def _index_by_name(self, values: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.params, values.tolist(), strict=True))

    def _convert_to_parameters(self, coordinates: np.ndarray) -> np.ndarray:
        return np.exp(coordinates, where=self.logarithmic, out=coordinates.copy())


def _convert_to_coordinates(values: np.ndarray, logarithmic: np.ndarray) -> np.ndarray:
    return np.log(values, where=logarithmic, out=values.astype(float))


def components(
    posterior: SourceLike,
    prior: SourceLike | None = None,
    params: Sequence[str] | None = None,
    *,
    linear: bool = False,
    burn_in: float | None = None,
    seed: int = 0,
) -> Constraints:
    """Run covariant PCA of a posterior against its prior (Dacunha et al. 2022, arXiv:2112.05737).

    Args:
        posterior: A store, a chain's root or file, GetDist samples, or a mapping of columns.
        prior: Prior samples, or a store, whose prior is used. It defaults to the prior of a store given as
            `posterior`.
        params: Parameter names, in any sampler's spelling. By default, those that both sources share.
        linear: Use the parameters themselves, instead of the logarithms of the positive ones.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
        seed: Seed of the flows.
    """
    if prior is None and not is_store(posterior):
        raise InputError("a chain does not hold its prior; give --prior with a chain of the prior's samples")
    if seed < 0:
        raise InputError(f"seed is {seed}; expected a non-negative integer")
    sources = [
        load_source(posterior, burn_in),
        load_source(posterior if prior is None else prior, burn_in, as_prior=True),
    ]
    selection = select_parameters(params, sources)
    samples = [source.require_samples(keys) for source, keys in zip(sources, selection.keys, strict=True)]
    reports = {}
    for role, source, keys, source_samples in zip(
        ("posterior", "prior"), sources, selection.keys, samples, strict=True
    ):
        require_independent_parameters(selection.names, [source_samples], source.name)
        reports[role] = source.build_report(keys, source_samples)
    logarithmic = np.all([source_samples.values.min(0) > 0 for source_samples in samples], axis=0) & (not linear)
    posterior_samples, prior_samples = (
        source_samples.replace_values(_convert_to_coordinates(source_samples.values, logarithmic))
        for source_samples in samples
    )
    linear_components = compute_covariant_components(
        posterior_samples, prior_samples, selection.keys[0].index("σ8") if "σ8" in selection.keys[0] else None
    )
    warnings = [*dict.fromkeys(w for source in sources for w in source.warnings), *selection.warnings]
    if linear_components.eigenvalues[0] < 1:
        warnings.append("the posterior is wider than the prior in every direction; are the two swapped?")
    return Constraints(
        selection.names,
        logarithmic,
        linear_components,
        reports,
        warnings,
        selection.labels,
        posterior_samples,
        prior_samples,
        seed,
    )
