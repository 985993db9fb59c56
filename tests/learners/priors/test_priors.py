import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from lensloop.learners.checks.support import require_support
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.density import compute_log_prior
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace


def make_space(**entries):
    return ParameterSpace({name: Parameter(**e) if isinstance(e, dict) else e for name, e in entries.items()})


def make_lensing_space(low=0.45, high=1.05, **entries):
    return make_space(
        omega_m={"uniform": (0.1, 0.8)}, sigma_8={"uniform": (0.2, 1.9)}, s_8={"bounds": (low, high)}, **entries
    )


def make_correlated_space(correlation, /, **second):
    return make_space(a={"normal": (1, 2), "correlation": {"b": correlation}}, b={"normal": (0, 0.1)} | second)


def compute_moments(points, weights=None):
    return np.average(points, axis=0, weights=weights), np.cov(points.T, aweights=weights)


def has_matching_moments(design_space, density_space):
    """Return whether the design of one prior has the mean and covariance of the other's density."""
    coordinates = Coordinates(density_space)
    grid = np.random.default_rng(0).uniform(*coordinates.bounds, (200_000, 2))
    mean, covariance = compute_moments(grid, special.softmax(compute_log_prior(coordinates, grid)))
    design_mean, design_covariance = compute_moments(coordinates.from_theta(sample_prior_sobol(design_space, 4096, 0)))
    width = np.sqrt(np.diag(covariance))
    return np.all(abs(design_mean - mean) < 0.03 * width) and np.all(
        abs(design_covariance - covariance) < 0.04 * np.outer(width, width)
    )


@pytest.mark.parametrize(
    "prior",
    [
        make_lensing_space(),
        make_correlated_space(0.7, bounds=(-0.05, 1)),
        make_space(a={"log_uniform": (1e-3, 10)}, b={"normal": (0, 1), "bounds": (0, 2)}),
    ],
    ids=["cut on S8", "correlated", "logarithmic and truncated"],
)
def test_design_matches_prior_density(prior):
    assert has_matching_moments(prior, prior)


def test_uncorrelated_design_differs_from_correlated_density():
    assert not has_matching_moments(make_correlated_space(0.0), make_correlated_space(0.3))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(0.3, 0.9), st.floats(0.02, 0.5), st.integers(1, 70), st.integers(0, 2**31))
def test_design_respects_bounds_and_round_trips_through_coordinates(low, span, count, seed):
    coordinates = Coordinates(make_lensing_space(low, low + span))
    theta = sample_prior_sobol(coordinates.space, count, seed)
    amplitude = theta[:, 1] * np.sqrt(theta[:, 0] / 0.3)
    assert len(theta) == count and np.all((low <= amplitude) & (amplitude <= low + span))
    np.testing.assert_allclose(coordinates.to_parameters(coordinates.to_points(theta)), theta)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: make_space(a={"normal": (0, 1), "correlation": {"b": 0.5}}, b={"uniform": (0, 1)}),
            "both have a normal",
        ),
        (lambda: make_space(a={"normal": (0, 1), "correlation": {"typo": 0.5}}), "a.correlation.typo"),
        (lambda: make_correlated_space(0.5, correlation={"a": 0.4}), "differs"),
        (lambda: make_correlated_space(0.5, nuisance=True), "or neither"),
        (
            lambda: make_space(
                a={"normal": (0, 1), "correlation": {"b": 0.9, "c": 0.9}},
                b={"normal": (0, 1), "correlation": {"c": -0.9}},
                c={"normal": (0, 1)},
            ),
            "positive definite",
        ),
        (lambda: make_lensing_space(5, 6), "empty"),
        (lambda: make_space(a=1.0), "nothing to infer"),
        (lambda: make_space(**{f"p{i}": {"uniform": (0, 1)} for i in range(31)}), "limit is 30"),
    ],
)
def test_invalid_prior_error_names_cause(build, cause):
    with pytest.raises(LearnerError, match=cause):
        build()


def test_prior_outside_simulated_support_is_rejected():
    require_support(make_lensing_space(0.6, 0.9), [make_lensing_space()])
    with pytest.raises(LearnerError, match=r"s_8 reaches \[0.45, 1.2\]"):
        require_support(make_lensing_space(high=1.2), [make_lensing_space()])


def test_changed_nuisance_prior_is_rejected():
    old, new = (make_lensing_space(m={"normal": (0, width), "nuisance": True}) for width in (0.02, 0.01))
    with pytest.raises(LearnerError, match="cannot change"):
        require_support(new, [old])
