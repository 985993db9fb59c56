"""`lensloop combine`: a store's posterior with another experiment's chain as the prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensloop.learners.analysis.chain_prior import reweight_chain
from lensloop.learners.analysis.likelihood import NO_HELD_OUT_MESSAGE, Likelihood
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.errors import InputError, format_suggestion
from lensloop.orchestrator.interpret.chain_export import write_getdist_chain
from lensloop.orchestrator.interpret.constraints import (
    DEFAULT_LEVELS,
    Constraints,
    list_fit_warnings,
    summarise_samples,
)
from lensloop.orchestrator.interpret.likelihood import read_likelihood
from lensloop.orchestrator.interpret.sources import MIN_EFFECTIVE_SIZE, Source, SourceLike, load_source
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.reader import OpenRun, open_reader
from lensloop.storage.chains.names import resolve_quantity

PROPOSAL_SAMPLE_COUNT = 8000
MAX_OUTSIDE_MASS = 0.2
"""The largest fraction of the result that may lie beyond the simulations near the store's posterior."""
MIN_REPORTED_FRACTION = 0.01


@dataclass(frozen=True, repr=False)
class Combination:
    """Weighted samples of a store's parameters, given both experiments."""

    values: np.ndarray
    """(row, name)."""
    weights: np.ndarray
    shared: list[str]
    """The parameters whose prior is the chain."""
    effective_samples: float
    chain: dict[str, Any]
    """The chain's format, row count, burn-in and moments."""
    constraints: Constraints
    _posterior: Posterior
    _log_posterior: np.ndarray

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), *self.warnings])

    @property
    def names(self) -> tuple[str, ...]:
        return self._posterior.names

    @property
    def mean(self) -> dict[str, float]:
        return {name: marginal.mean for name, marginal in self.constraints.marginals.items()}

    @property
    def std(self) -> dict[str, float]:
        return {name: marginal.std for name, marginal in self.constraints.marginals.items()}

    @property
    def warnings(self) -> list[str]:
        return self.constraints.warnings

    def export(self, root: Location) -> None:
        """Write the weighted samples as the GetDist chain `root`."""
        write_getdist_chain(root, self._posterior, self.values, self.weights, self._log_posterior)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        details = {"shared": self.shared, "effective_samples": round(self.effective_samples), "chain": self.chain}
        return self.constraints.to_json() | details

    def lines(self) -> list[str]:
        """Return the text that the command prints."""
        return [
            f"The prior of {', '.join(self.shared)} is {self.chain['source']}; {self.chain['burn_in']}.",
            f"The chain has {self.chain['effective_samples']:,} effective samples, and the result "
            f"{self.effective_samples:,.0f}, so "
            f"each mean has a Monte Carlo error of about {self.effective_samples**-0.5:.2g}σ.",
            *self.constraints.lines(),
        ]


def combine(
    store: Location | OpenRun,
    prior: SourceLike,
    params: Sequence[str] | None = None,
    *,
    burn_in: float | None = None,
    seed: int = 0,
) -> Combination:
    """Weight the samples of an independent experiment by a store's likelihood.

    Args:
        store: A store's path or URL, or a `Run`.
        prior: A chain's root or file, another store, GetDist samples, or a mapping of columns.
        params: The inferred parameters whose prior the chain replaces. By default, all that vary in it.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
        seed: For the draws of the parameters that the chain lacks.
    """
    reader = open_reader(store)
    posterior, likelihood, source = reader.read_posterior(), read_likelihood(reader), load_source(prior, burn_in)
    if source.name == reader.store.location:
        raise InputError(f"the prior is {source.name} itself, whose data would count twice; give another experiment")
    space, rng = posterior.space, np.random.default_rng(seed)
    available = _find_varying_keys(space, source)
    shared = _select_shared_names(space, source, available, params)
    keys = [available[name] for name in shared]
    chain = source.require_samples(keys)
    own_samples = posterior.sample(PROPOSAL_SAMPLE_COUNT)[:, : len(space.inferred)]
    result = reweight_chain(likelihood, chain, shared, own_samples, rng)
    effective_size, min_size = result.samples.effective_size, max(MIN_EFFECTIVE_SIZE, 10 * len(shared))
    if effective_size < min_size:
        raise InputError(
            f"{source.name} keeps {effective_size:.0f} of its {chain.effective_size:.0f} effective samples under this "
            f"likelihood; expected at least {min_size}. It is too short, much wider than the posterior, or in tension "
            "with it: see `lensloop tension`, or sample both likelihoods together with Cobaya"
        )
    warnings = [*list_fit_warnings(reader), *source.warnings, *_list_prior_warnings(space, available, shared, chain)]
    warnings += _check_extrapolation(
        likelihood, result.samples.values[resample_systematic(result.samples.weights, 4000, rng)]
    )
    samples = result.samples.replace_values(space.append_derived(result.samples.values))
    return Combination(
        samples.values,
        samples.weights / samples.weights.max(),
        shared,
        effective_size,
        source.build_report(keys, chain),
        summarise_samples(posterior, samples, None, DEFAULT_LEVELS, warnings),
        posterior,
        source.get_log_posterior(keys)[result.rows] + result.log_factor,
    )


def _find_varying_keys(space: ParameterSpace, source: Source) -> dict[str, str]:
    """Return the key in `source` of each parameter of `space` that varies there, by name."""
    quantities = {name: resolve_quantity(name, label=space.latex.get(name, "")) for name in space.ranges}
    keys = {name: source.columns.find_key(quantity) for name, quantity in quantities.items()}
    return {name: key for name, key in keys.items() if key and source.is_varying(key)}


def _select_shared_names(
    space: ParameterSpace, source: Source, available: dict[str, str], params: Sequence[str] | None
) -> list[str]:
    requested = list(dict.fromkeys([params] if isinstance(params, str) else params or ()))
    for name in requested:
        if name not in space.inferred:
            raise InputError(f"params: {name} is no inferred parameter; {format_suggestion(name, space.inferred)}")
        if name not in available:
            raise InputError(f"params: {name} does not vary in {source.name}; omit it")
    if not (shared := requested or [name for name in space.inferred if name in available]):
        raise InputError(
            f"{source.name} varies none of {', '.join(space.inferred)}; it has "
            f"{', '.join(source.columns.chain.names[:12])}"
        )
    return shared


def _list_prior_warnings(
    space: ParameterSpace, available: dict[str, str], shared: list[str], chain: Samples
) -> list[str]:
    """Describe what the chain knows and the result does not use."""
    warnings = []
    for name in available:
        if name in space.fixed:
            warnings.append(f"{name} varies in the chain, but the likelihood has it fixed at {space.fixed[name]:g}")
        elif name in space.priors and name not in space.inferred:
            warnings.append(f"{name} is a nuisance parameter, so the chain's constraint on it is not used")
        elif name in space.expressions and (own := space.derived.inputs[name] - {*shared, *space.fixed}):
            warnings.append(
                f"the chain's constraint on {name} is not used, since it depends on {', '.join(sorted(own))}"
            )
    for name, column in zip(shared, chain.values.T, strict=True):
        low, high = space.ranges[name]
        if (fraction := np.average((column < low) | (column > high), weights=chain.weights)) > MIN_REPORTED_FRACTION:
            warnings.append(
                f"{fraction:.0%} of the chain is dropped, since {name} is outside [{low:g}, {high:g}] there"
            )
    return warnings


def _check_extrapolation(likelihood: Likelihood, parameters: np.ndarray) -> list[str]:
    """Raise if the samples `parameters` lie far from the simulations, and return a warning if a few do."""
    if not likelihood.has_held_out:
        return [f"the result may lie outside the trained region, which is unknown: {NO_HELD_OUT_MESSAGE}"]
    fraction = likelihood.compute_outside_mass(parameters)
    message = f"{fraction:.0%} of the result lies outside the region for which the likelihood was trained"
    if fraction > MAX_OUTSIDE_MASS:
        raise InputError(
            f"{message}; expected at most {MAX_OUTSIDE_MASS:.0%}. Narrow the priors to the chain's range, and "
            "simulate there with `lensloop resume --config` and a larger budget"
        )
    return [message] if fraction > 5 * MIN_REPORTED_FRACTION else []
