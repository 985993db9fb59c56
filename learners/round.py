"""One round, as a pure function of the simulations so far."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from lensloop.learners.acquisition.batch import propose_batch
from lensloop.learners.acquisition.candidates import CandidateSet
from lensloop.learners.acquisition.expected_gain import GainModel
from lensloop.learners.acquisition.failures import fit_failure_map
from lensloop.learners.acquisition.proposals import design_batch
from lensloop.learners.checks.convergence import compute_error_budget
from lensloop.learners.checks.extrapolation import count_near_failures
from lensloop.learners.checks.suite import run_checks
from lensloop.learners.data.batches import compute_min_simulation_count
from lensloop.learners.errors import LearnerError
from lensloop.learners.likelihood.context import TrainingContext
from lensloop.learners.likelihood.tuning import compute_trial_count, tune_hyperparameters
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.posterior.estimate import WeightedPoints
from lensloop.learners.posterior.fit import Fit, fit_posterior
from lensloop.learners.posterior.sensitivity import compute_sensitivity
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.records import LabelledArray, Record, Simulations, Task
from lensloop.learners.serialization import serialize_fit

MAX_REFITS = 3
STABLE_WIDTH_FACTOR, ROUGH_WIDTH_FACTOR = 3.0, 30.0
MAX_TEMPERATURE = 5.0
GAUSSIAN_DEGREES_OF_FREEDOM = 1e6


def learn_round(
    task: Task,
    simulations: Simulations,
    pending: np.ndarray,
    batch_size: int,
    previous: Record | None,
    pending_seeds: np.ndarray | None = None,
) -> Record:
    """Fit the simulations, check the fit, and propose the next batch.

    Args:
        task: The question.
        simulations: The finished rows.
        pending: The rows of `theta` that were proposed but are not among `simulations`, (simulation, parameter).
        batch_size: How many rows to propose; 0 asks for the final, finer posterior.
        previous: The last round, if it answered the same question.
        pending_seeds: The seeds of the pending rows, (simulation,). Left out, none has the matched seed.
    """
    rng = np.random.default_rng([task.seed, len(simulations.theta), len(pending), batch_size])
    is_expensive, used = simulations.get_fidelity_mask(cheap=False), np.concatenate([simulations.theta, pending])
    successful = np.flatnonzero(simulations.realisations * is_expensive)
    if len(successful) < (min_count := compute_min_simulation_count(len(task.learner.members))):
        if not batch_size:
            raise LearnerError(
                f"{len(successful)} simulations succeeded; a posterior needs at least {min_count}. Raise the budget"
            )
        return Record(design_batch(task, batch_size, rng, used), {})
    # More threads would change the order of sums, and with it every later batch.
    with threadpool_limits(1):
        fit, trials = update_fit(task, simulations, previous, not batch_size, rng)
        coordinates, temperature = fit.coordinates, _compute_temperature(fit)
        points = coordinates.from_theta(simulations.theta)
        is_attempted = np.isfinite(points).all(1) & is_expensive
        points, is_failed = points[is_attempted], simulations.realisations[is_attempted] == 0
        failures, sensitivity = fit_failure_map(points, is_failed), compute_sensitivity(fit)
        budget = compute_error_budget(fit, sensitivity)
        batch: dict[str, LabelledArray] = {"proposals": (("proposal", "parameter"), used[:0])}
        if batch_size:
            candidates = CandidateSet(
                coordinates, _build_cloud(fit), fit.shares, temperature, coordinates.from_theta(pending), failures, rng
            )
            gains = GainModel(fit, sensitivity, budget, _find_matched_label(fit, simulations))
            is_matched = np.zeros(len(pending), bool) if pending_seeds is None else pending_seeds == task.matched_seed
            batch = propose_batch(candidates, gains, batch_size, used, is_matched)
        checks = run_checks(fit, budget, simulations.summary[successful[0], 0], not batch_size, rng)
        record = serialize_fit(fit, temperature, not batch_size)
    check = checks.attrs | {
        "failure_mass": float(np.mean(failures(fit.samples[:4000]) > 0.5)) if failures else 0.0,
        "near_failures": count_near_failures(fit, points, is_failed),
        "undeclared_seeds": 0 if simulations.seeds is None else int(np.sum(simulations.seeds[successful] < 0)),
    }
    top_level = {key: check[key] for key in ("disagreement", "converged", "failure_mass")}
    return Record(record.arrays | checks.arrays | batch, record.attrs | top_level | {"check": check, "trials": trials})


def update_fit(
    task: Task, simulations: Simulations, previous: Record | None, is_final: bool, rng: np.random.Generator
) -> tuple[Fit, list[dict[str, Any]]]:
    """Fit around the previous posterior, and again while the new one lies elsewhere.

    Args:
        task: The question.
        simulations: The finished rows.
        previous: The last round, if it answered the same question.
        is_final: Whether this is the run's last fit.
        rng: For training and sampling.

    Returns:
        The fit, and the tuning trials so far.
    """
    coordinates, attrs = Coordinates(task.space), previous.attrs if previous else {}
    trials = list(attrs.get("trials", []))
    if previous and "posterior" in attrs:
        samples = coordinates.to_points(previous.arrays["samples"][1][:, : len(coordinates.axes)])
        if trials:
            task = replace(task, learner=task.learner.model_copy(update=attrs["hyperparameters"]))
    else:
        samples = coordinates.from_theta(sample_prior_sobol(task.space, 512, rng))
    context = TrainingContext.from_simulations(task, simulations, GaussianApproximation.from_points(samples))
    # A suite has no earlier round to say where its posterior is, and a rough fit finds that.
    for _ in range(MAX_REFITS if "posterior" not in attrs and is_final else 0):
        rough = fit_posterior(context, context.list_compressors()[0], False, rng).posterior_gaussian
        is_found = _is_stable(context.training.posterior_gaussian, rough, ROUGH_WIDTH_FACTOR)
        del context  # It holds two copies of the data.
        context = TrainingContext.from_simulations(task, simulations, rough)
        if is_found:
            break
    simulation_count = len(context.training.indices)
    if trial_count := compute_trial_count(task, simulation_count):
        name = attrs.get("compressor") or context.list_compressors()[0]
        context, trials = tune_hyperparameters(simulations, context, name, trials, trial_count, rng)
    # A selection costs several fits, and its winner seldom changes before the simulations have doubled.
    has_doubled = simulation_count.bit_length() > attrs.get("check", {}).get("simulations", 0).bit_length()
    compressor = None if is_final or has_doubled else attrs["compressor"]
    fit = fit_posterior(context, compressor, is_final, rng)
    # The next round starts from this posterior anyway, so only the last one needs to insist.
    for _ in range(MAX_REFITS if is_final and not task.learner.frozen else 0):
        if _is_stable(context.training.posterior_gaussian, fit.posterior_gaussian):
            break
        context = TrainingContext.from_simulations(context.task, simulations, fit.posterior_gaussian)
        fit = fit_posterior(context, compressor, is_final, rng)
    return fit, trials


def _is_stable(old: GaussianApproximation, new: GaussianApproximation, factor: float = STABLE_WIDTH_FACTOR) -> bool:
    """Return whether a posterior has moved by under 2σ, and no width has changed by `factor`."""
    widths = np.linalg.svdvals(np.linalg.solve(old.cholesky_factor, new.cholesky_factor))
    return bool(old.compute_distance(new.mean[None])[0] < 2 and widths.min() > 1 / factor and widths.max() < factor)


def _compute_temperature(fit: Fit) -> float:
    """Return the acquisition temperature, 1 + (MAX_TEMPERATURE − 1) / (1 + gain / 0.25).

    `gain` is the networks' reduction of the held-out loss, in nats. Polynomials learn from far away, and networks only
    from nearby.
    """
    gain = float(fit.shares @ [member.gain for member in fit.likelihood.ensemble.members])
    return 1 + (MAX_TEMPERATURE - 1) / (1 + gain / 0.25)


def _build_cloud(fit: Fit) -> WeightedPoints:
    """Return the posterior's weighted points, with Gaussian tails. A tempered Student-t would fill the whole prior."""
    ensemble, cloud = fit.likelihood.ensemble, fit.estimate.cloud
    members = [replace(member, degrees_of_freedom=GAUSSIAN_DEGREES_OF_FREEDOM) for member in ensemble.members]
    values = replace(fit.likelihood, ensemble=replace(ensemble, members=members))(cloud.points)
    return replace(cloud, log_ratio=values - special.logsumexp(values + cloud.log_prior_mass, axis=1, keepdims=True))


def _find_matched_label(fit: Fit, simulations: Simulations) -> int | None:
    """Return the training set's label of the run's matched seed, if several of its simulations have that seed."""
    if (seed := fit.context.task.matched_seed) is None or simulations.seeds is None:
        return None
    labels = fit.training.groups.seed[simulations.seeds[fit.training.indices] == seed]
    return int(labels[0]) if len(labels) > 1 else None
