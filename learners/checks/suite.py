"""All the checks of a fit, as the store keeps them."""

from typing import Any

import numpy as np

from lensloop.learners.checks.convergence import ErrorBudget
from lensloop.learners.checks.coverage import LEVELS, check_coverage
from lensloop.learners.checks.extrapolation import compute_outside_mass
from lensloop.learners.checks.goodness_of_fit import check_goodness_of_fit
from lensloop.learners.checks.verdict import CONVERGENCE_THRESHOLD_SIGMA, MIN_SEED_COUNT, SIGNIFICANCE_LEVEL
from lensloop.learners.posterior.fit import Fit
from lensloop.learners.posterior.sensitivity import list_parameters_of_interest
from lensloop.learners.records import LabelledArray, Record


def combine_p_values(p_values: dict[str, float]) -> dict[str, Any]:
    """Combine several tests by Bonferroni's bound. A test that gives no number has failed.

    Args:
        p_values: By the name of the test.
    """
    tests = {name: float(np.nan_to_num(p)) for name, p in p_values.items()}
    p_value = min([1.0, *(len(tests) * p for p in tests.values())])
    return {"passed": p_value >= SIGNIFICANCE_LEVEL, "p_value": p_value, "tests": tests}


def run_checks(
    fit: Fit, budget: ErrorBudget, simulated_vector: np.ndarray, is_final: bool, rng: np.random.Generator
) -> Record:
    """Run every check that needs only the successful simulations.

    Args:
        fit: The likelihood and its posterior.
        budget: The errors of that posterior.
        simulated_vector: Any simulated data vector, (feature,).
        is_final: Whether to rank among more simulations.
        rng: For the ranks.
    """
    task, screening, groups = fit.context.task, fit.context.screening, fit.training.groups
    coverage = check_coverage(fit, 320 if is_final else 128, rng)
    goodness = check_goodness_of_fit(fit, task.observed, simulated_vector)
    errors = dict(zip(task.space.reported, np.nan_to_num(budget.total, nan=1e3, posinf=1e3).tolist(), strict=False))
    interest = list_parameters_of_interest(task)
    error, is_matched = max(errors[name] for name in interest), groups.seed_sizes > 1
    attrs = {
        "coverage": combine_p_values(coverage.p_values),
        "fit": combine_p_values(goodness.p_values)
        | {"chi_squared": min(goodness.chi_squared, 1e300), "expected": goodness.expected},
        "errors": errors,
        "parameters_of_interest": interest,
        "disagreement": error,
        "converged": error < CONVERGENCE_THRESHOLD_SIGMA
        and groups.seed_count >= MIN_SEED_COUNT
        and fit.estimate.method["passed"],
        "simulations": len(fit.training.indices),
        "seeds": groups.seed_count,
        "points": int(groups.point.max()) + 1,
        "matched": {"simulations": int(is_matched.sum()), "correlation": fit.model.baseline.fit.correlations[0]},
        "outside_mass": compute_outside_mass(fit),
        "outliers": screening.outliers,
        "redrawn_nuisance": screening.redrawn_nuisance,
        "repeated_noise": screening.repeated_noise_count,
        "approximate_covariance": None if task.covariance is None else fit.context.covariance.is_approximate,
        "method": fit.estimate.method,
    }
    arrays: dict[str, LabelledArray] = {
        "ranks": (("held_out", "axis"), coverage.ranks.astype(np.float32)),
        "coverage": (("coverage_curve", "level"), np.array([LEVELS, coverage.credible, coverage.tarp])),
        "prediction": (("moment", "feature"), np.array([goodness.prediction, goodness.prediction_std])),
    }
    return Record(arrays, attrs)
