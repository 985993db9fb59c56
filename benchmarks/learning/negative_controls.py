"""Negative controls of the checks: a narrowed likelihood, a shifted one, and an observation with a systematic error."""

from dataclasses import replace

import numpy as np

from lensloop.learners.checks.convergence import compute_error_budget
from lensloop.learners.checks.suite import run_checks
from lensloop.learners.posterior.sensitivity import compute_sensitivity
from lensloop.learners.round import update_fit


def distort_fit(fit, narrowing=1.0, shift=0.0):
    """Return `fit` with a likelihood that is `narrowing` times narrower, and moved by `shift` σ in S8."""
    offset = shift * fit.posterior_gaussian.covariance[1] / fit.posterior_gaussian.covariance[1, 1] ** 0.5
    validation = fit.model.validation
    members = [replace(member, whitening=narrowing * member.whitening) for member in validation.members]
    validation = replace(validation, basis=replace(validation.basis, centre=validation.basis.centre + offset))
    trainer = replace(fit.model.trainer, baseline=replace(fit.model.baseline, validation=validation))
    samples = fit.posterior_gaussian.mean + offset + (fit.estimate.samples - fit.posterior_gaussian.mean) / narrowing
    model = replace(fit.model, trainer=trainer, trained=tuple(members))
    return replace(fit, model=model, estimate=replace(fit.estimate, samples=samples))


def run_negative_controls(run, band_count):
    """Return, for each control, whether its check passes. `raised` adds 3% to every second band of the observation."""
    rng, task, simulated_vector = np.random.default_rng(0), run.task, run.simulations.summary[0, 0]

    def run_check(fit, check):
        budget = compute_error_budget(fit, compute_sensitivity(fit))
        return run_checks(fit, budget, simulated_vector, True, rng).attrs[check]["passed"]

    raised = (task.observed.reshape(band_count, -1) * (1 + 0.03 * (np.arange(band_count) % 2))[:, None]).ravel()
    reference_fit, raised_fit = (
        update_fit(replace(task, observed=observed), run.simulations, run.records[-1], False, rng)[0]
        for observed in (task.observed, raised)
    )
    return {
        "narrowed": run_check(distort_fit(reference_fit, narrowing=1.5), "coverage"),
        "shifted": run_check(distort_fit(reference_fit, shift=1.0), "coverage"),
        "raised": run_check(raised_fit, "fit"),
    }
