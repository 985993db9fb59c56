import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from lensloop.learners.numerics.basis import Basis, list_monomials, select_monomials
from lensloop.learners.numerics.regression import MIN_NOISE_VARIANCE, RegressionProblem, Replicates, Targets


def make_problem(rng, replicate_count=0):
    """Thirty units and six columns. Hyperparameters: two groups of columns, two noise parts, two sets of replicates."""
    replicates = tuple(
        Replicates(np.arange(30), np.ones(30), rng.standard_normal((30, 6)), 4 + index)
        for index in range(replicate_count)
    )
    noise_loadings = np.c_[np.zeros((30, 2)), np.ones(30), rng.random(30), np.zeros((30, 2))]
    features = np.eye(6)[[0, 0, 0, 1, 1, 1]]
    problem = RegressionProblem(
        rng.standard_normal((30, 6)), features, noise_loadings, np.zeros(6), np.ones(6), replicates
    )
    return problem, Targets(rng.standard_normal((30, 2)), tuple(rng.standard_normal((replicate_count, 30, 2))))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 10**6))
def test_solution_equals_gaussian_process_posterior(seed):
    rng = np.random.default_rng(seed)
    (problem, targets), hyperparameters = make_problem(rng), rng.standard_normal(6)
    solution, prior = (
        problem.solve(targets, hyperparameters),
        np.diag(np.exp(problem.column_features @ hyperparameters)),
    )
    noise = np.diag(problem.noise_loadings @ np.exp(hyperparameters) + MIN_NOISE_VARIANCE)
    gain = prior @ problem.design.T @ np.linalg.inv(problem.design @ prior @ problem.design.T + noise)
    np.testing.assert_allclose(solution.coefficients, gain @ targets.means, atol=1e-10)
    covariance = solution.root @ solution.root.T / solution.scale
    np.testing.assert_allclose(covariance, prior - gain @ problem.design @ prior, atol=1e-10)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(0, 10**6), st.integers(0, 2))
def test_gradient_equals_finite_differences(seed, replicate_count):
    rng = np.random.default_rng(seed)
    (problem, targets), start = make_problem(rng, replicate_count), rng.standard_normal(6)
    expected = optimize.approx_fprime(start, lambda values: problem.solve(targets, values).cost, 1e-6)
    np.testing.assert_allclose(problem.solve(targets, start).gradient, expected, atol=1e-3)


def test_evidence_search_reaches_minimum():
    problem, targets = make_problem(np.random.default_rng(0), 2)
    targets = Targets(targets.means + problem.design[:, :2] * 3, targets.deviations)
    lowest = optimize.minimize(lambda values: problem.solve(targets, values).cost, np.zeros(6)).fun
    assert problem.maximise_evidence(targets).cost == pytest.approx(lowest, abs=0.3)
    assert problem.solve(targets, problem.prior_mean).cost > lowest + 2


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(1, 12), st.integers(20, 150), st.integers(0, 10**6))
def test_selected_monomials_include_their_factors_and_evaluate_as_powers(parameter_count, count, seed):
    rng = np.random.default_rng(seed)
    powers = select_monomials(2 * rng.standard_normal((2, 4 + 2 * parameter_count)), count)
    selected = set(map(tuple, powers))
    assert len(selected) == len(powers) <= count and np.all(np.diff(powers.sum(1)) >= 0)
    np.testing.assert_array_equal(powers[: 1 + parameter_count], list_monomials(parameter_count, 1))
    factors = (powers[:, None] - np.eye(parameter_count, dtype=int))[powers > 0]
    assert set(map(tuple, factors)) <= selected
    points = rng.standard_normal((5, parameter_count))
    values = Basis(np.ones(parameter_count), np.full(parameter_count, 2), powers).evaluate(points)
    np.testing.assert_allclose(values, np.prod(((points[:, None] - 1) / 2) ** powers, axis=2))
