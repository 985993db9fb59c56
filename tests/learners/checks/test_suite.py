from dataclasses import replace

import numpy as np
import pytest

from lensloop.learners.checks.convergence import compute_error_budget
from lensloop.learners.checks.suite import run_checks
from lensloop.learners.checks.verdict import VerdictContext, format_verdict, list_reasons
from lensloop.learners.posterior.sensitivity import compute_sensitivity
from lensloop.learners.round import update_fit
from tests.support.inputs import toy_problems

NO_FAILURES = {"failure_mass": 0, "near_failures": {"failed": 0, "total": 40}, "undeclared_seeds": 0}


@pytest.fixture(scope="module")
def fit():
    return update_fit(
        toy_problems.make_task(), toy_problems.simulate_around_truth(600), None, True, np.random.default_rng(0)
    )[0]


def check_fit(fit, observed=toy_problems.OBSERVED):
    fit = replace(fit, context=replace(fit.context, task=replace(fit.context.task, observed=observed)))
    budget = compute_error_budget(fit, compute_sensitivity(fit))
    return run_checks(fit, budget, observed, True, np.random.default_rng(0))


def transform_members(fit, transform):
    """Spoil the held-out likelihood."""
    validation = transform(fit.model.validation)
    trainer = replace(fit.model.trainer, baseline=replace(fit.model.baseline, validation=validation))
    return replace(fit, model=replace(fit.model, trainer=trainer, trained=tuple(validation.members)))


def narrow_likelihood(ensemble, factor=1.5):
    return replace(ensemble, members=[replace(m, whitening=factor * m.whitening) for m in ensemble.members])


def widen_likelihood(ensemble):
    return narrow_likelihood(ensemble, 0.5)


def shift_likelihood(ensemble):
    centre = ensemble.basis.centre + np.array([toy_problems.SIGMA, 0])
    return replace(ensemble, basis=replace(ensemble.basis, centre=centre))


def test_calibrated_fit_passes_with_diagonal_coverage_curves(fit):
    record = check_fit(fit)
    assert record.attrs["coverage"]["passed"] and record.attrs["fit"]["passed"] and record.attrs["converged"]
    assert not list_reasons(record.attrs | NO_FAILURES, VerdictContext())
    levels, *curves = record.arrays["coverage"][1]
    assert abs(curves - levels).max() < 0.1


@pytest.mark.parametrize(
    ("transform", "test_name"),
    [(narrow_likelihood, "width_around"), (widen_likelihood, "too_wide"), (shift_likelihood, "shift_near")],
)
def test_coverage_fails_for_miscalibrated_likelihood(fit, transform, test_name):
    attrs = check_fit(transform_members(fit, transform)).attrs
    assert not attrs["coverage"]["passed"] and attrs["coverage"]["tests"][test_name] < 1e-3
    assert any("Coverage failed" in reason for reason in list_reasons(attrs | NO_FAILURES, VerdictContext()))


def test_coverage_detects_bias_local_to_observation():
    def simulate_with_local_bias(theta, rng):
        is_near = np.linalg.norm(theta - toy_problems.TRUTH, axis=1, keepdims=True) < 1.6 * toy_problems.SIGMA
        return toy_problems.simulate_linear(theta + is_near * [toy_problems.SIGMA, 0], rng)

    tests = toy_problems.fit_final_round(
        toy_problems.make_task(), toy_problems.simulate_around_truth(600, simulate=simulate_with_local_bias)
    ).attrs["check"]["coverage"]["tests"]
    assert tests["shift_near"] < 0.002


def test_goodness_of_fit_detects_residual_orthogonal_to_summaries(fit):
    orthogonal_direction = np.linalg.svd(toy_problems.SLOPES)[2][-1]
    verdict = check_fit(fit, toy_problems.OBSERVED + 9 * orthogonal_direction).attrs["fit"]
    assert not verdict["passed"] and verdict["tests"]["compressed"] > 0.1


def test_member_disagreement_fails_convergence(fit):
    shifted_samples = fit.estimate.samples + 0.4 * toy_problems.SIGMA * np.array([-1, 1, -1, 1])[:, None, None]
    attrs = check_fit(replace(fit, estimate=replace(fit.estimate, samples=shifted_samples))).attrs
    assert not attrs["converged"] and format_verdict(attrs | {"failure_mass": 0})[-1].startswith("NOT converged")
