"""The posterior of a stored fit under another prior, or with parameters fixed. Its likelihood stays as it is."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.analysis.posteriors import SampledPosterior, refine_evidence, sample_mixture
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Record
from lensloop.learners.serialization import summarise_samples

SAMPLE_COUNT = 10_240
MAX_TRUNCATED_MASS = 0.01
"""A normal prior without bounds is cut to the run's range if it loses no more than this."""


def override_priors(space: ParameterSpace, overrides: Mapping[str, Parameter | float]) -> ParameterSpace:
    """Return a space with some entries replaced. It lies inside the old one, where the likelihood was trained.

    Args:
        space: The run's parameters.
        overrides: By name: a fixed value, a prior, or only `bounds`, which truncate the old prior.
    """
    entries = dict(space.entries)
    for name, override in overrides.items():
        old = space.entries.get(name, Parameter())
        assert isinstance(old, Parameter), "the caller accepts only reported parameters"
        entries[name] = _merge_entry(name, old, override, space)
    normal_names = {name for name, entry in entries.items() if isinstance(entry, Parameter) and entry.normal}
    # The partners of a parameter that is no longer normal keep their marginal priors.
    for name in normal_names:
        prior = entries[name]
        assert isinstance(prior, Parameter)
        kept = {other: r for other, r in prior.correlation.items() if other in normal_names or other not in overrides}
        entries[name] = prior.model_copy(update={"correlation": kept})
    return replace(space, entries=entries)


def _merge_entry(name: str, old: Parameter, new: Parameter | float, space: ParameterSpace) -> Parameter | float:
    low, high = space.cuts.get(name, (-np.inf, np.inf)) if name in space.expressions else space.ranges[name]
    if isinstance(new, Parameter) and (new.nuisance or new.derived):
        raise LearnerError(f"parameters.{name}: an analysis cannot set nuisance or derived; remove that key")
    if isinstance(new, Parameter) and not new.is_free:
        if not new.bounds or max(new.bounds[0], low) >= min(new.bounds[1], high):
            raise LearnerError(
                f"parameters.{name} has bounds = {new.bounds and list(new.bounds)}; "
                f"expected a number, a prior, or bounds that overlap [{low:g}, {high:g}]"
            )
        return old.model_copy(update={"bounds": (max(new.bounds[0], low), min(new.bounds[1], high))})
    if name in space.expressions:
        raise LearnerError(f"parameters.{name} is derived, so it has no prior or value; expected bounds = [low, high]")
    if isinstance(new, Parameter) and new.normal and not new.bounds:
        kept_mass = np.diff(special.ndtr((np.array([low, high]) - new.normal[0]) / new.normal[1]))[0]
        new = new.model_copy(update={"bounds": (low, high)}) if kept_mass >= 1 - MAX_TRUNCATED_MASS else new
    new_low, new_high = new.support if isinstance(new, Parameter) else (new, new)
    if new_low < low or new_high > high:
        received = f"reaches [{new_low:g}, {new_high:g}]" if isinstance(new, Parameter) else f"is {new:g}"
        raise LearnerError(
            f"parameters.{name} {received}; expected values within the run's prior, [{low:g}, {high:g}], where the "
            "likelihood was trained. Narrow it, with bounds if it is normal, or widen the run with `resume --config`"
        )
    return new.model_copy(update={"latex": new.latex or old.latex}) if isinstance(new, Parameter) else new


def change_prior(fitted_space: ParameterSpace, fit: Record, observed: np.ndarray, space: ParameterSpace) -> Record:
    """Sample the posterior under another prior, and compute its Bayes factor against the fit's own prior.

    Args:
        fitted_space: The parameters and priors of the fit.
        fit: A round with a posterior.
        observed: Its observed data vector, (feature,).
        space: From `override_priors`.

    Returns:
        The array `samples`, and the attributes `posterior`, `method`, `sampler_converged`, `outside_mass`,
        `log_bayes_factor` and `log_bayes_factor_error`.
    """
    rng, likelihood = np.random.default_rng(0), Likelihood(fitted_space, fit, observed, space)
    coordinates, fitted_coordinates, mixture = Coordinates(space), Coordinates(fitted_space), likelihood.bind_data()
    points = fitted_coordinates.to_points(fit.arrays["samples"][1][:, : len(fitted_space.inferred)])
    with threadpool_limits(1):
        posterior = sample_mixture(mixture, coordinates, SAMPLE_COUNT, True, rng)
        posterior = refine_evidence(posterior, mixture, coordinates, rng)
        reference = refine_evidence(
            SampledPosterior(points, True, fit.attrs["log_evidence"]),
            Likelihood(fitted_space, fit, observed).bind_data(),
            fitted_coordinates,
            rng,
        )
    parameters = coordinates.to_parameters(posterior.points)
    samples = space.append_derived(parameters)
    attrs = {
        "posterior": summarise_samples(space.reported, samples),
        "method": "sampler",
        "sampler_converged": posterior.is_converged,
        "outside_mass": likelihood.compute_outside_mass(parameters),
        "log_bayes_factor": posterior.log_evidence - reference.log_evidence,
        "log_bayes_factor_error": float(np.hypot(posterior.log_evidence_error, reference.log_evidence_error)),
    }
    return Record({"samples": (("sample", "reported"), samples)}, attrs)
