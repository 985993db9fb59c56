"""Covariant components of posteriors that measure a known power law."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lensloop
from tests.support.inputs import chains
from tests.support.store_builder import StoreBuilder

NAMES = ["omegam", "sigma8"]


def sample_lensing_pair(count=20_000, seed=0):
    """Return a posterior and its prior. The data fix ln σ8 + 0.6 ln Ωm to 0.02; the prior width is 0.3 √1.36."""
    rng, exponents = np.random.default_rng(seed), np.array([0.6, 1])
    covariance = np.linalg.inv(np.eye(2) / 0.09 + np.outer(exponents, exponents) / 0.02**2)
    draws = (rng.multivariate_normal(np.log([0.3, 0.8]), c, count) for c in (covariance, 0.09 * np.eye(2)))
    return [np.exp(values) for values in draws]


def compute_components(pair, **options):
    return lensloop.components(*(dict(zip(NAMES, values.T, strict=True)) for values in pair), **options)


def test_power_law_and_improvement_are_recovered():
    result = compute_components(sample_lensing_pair())
    best, rest = result.to_json()["components"]
    assert best["exponents"] == pytest.approx({"omegam": 0.6, "sigma8": 1}, abs=0.005)
    assert best["improvement"] == pytest.approx(1 + 0.09 * 1.36 / 0.02**2, rel=0.05)
    assert best["width"] == pytest.approx(0.02, rel=0.03)
    assert sum(best["contributions"].values()) == pytest.approx(1)
    assert rest["improvement"] == pytest.approx(1, abs=0.05)
    assert ")^0.60 = 1 ± 0.02" in result.lines()[0]


def test_jackknife_errors_match_scatter_between_chains():
    result = [compute_components(sample_lensing_pair(1000, seed)).linear for seed in range(40)]
    scatter = np.std([(one.exponents[0, 0], one.eigenvalues[0]) for one in result], axis=0)
    stated = np.mean([(one.exponent_errors[0, 0], one.eigenvalue_errors[0]) for one in result], axis=0)
    assert stated == pytest.approx(scatter, rel=0.35)


@settings(derandomize=True, max_examples=10, deadline=None, database=None)
@given(st.tuples(st.integers(-12, 12), st.integers(-12, 12)), st.floats(-2, 2), st.floats(-0.4, 0.4))
def test_components_are_invariant_to_units_and_linear_maps(powers, upper, lower):
    pair, units = sample_lensing_pair(1000), 10.0 ** np.array(powers)
    before, after = compute_components(pair).linear, compute_components([values * units for values in pair]).linear
    assert after.eigenvalues == pytest.approx(before.eigenvalues)
    assert after.exponents == pytest.approx(before.exponents)
    assert after.contributions == pytest.approx(before.contributions)
    matrix = np.array([[1, upper], [lower, 1]]) * units
    before, after = (
        compute_components([values @ m for values in pair], linear=True).linear for m in (np.eye(2), matrix)
    )
    assert after.eigenvalues == pytest.approx(before.eigenvalues)
    combination = matrix @ after.exponents[0]
    assert combination / combination[1] == pytest.approx(before.exponents[0] / before.exponents[0, 1])


def test_nonlinear_components_follow_curved_degeneracy():
    """The data fix b − a²/2, so the weaker component is that parabola, and the metric is steep across it."""
    rng = np.random.default_rng(0)
    a, noise = rng.standard_normal((2, 40_000))
    prior = dict(zip("ab", 3 * rng.standard_normal((2, 40_000)), strict=True))
    result = lensloop.components({"a": a, "b": a**2 / 2 + 0.2 * noise}, prior, linear=True)
    along, height = result.curves[1][np.abs(result.curves[1][:, 0]) < 1.5].T
    assert np.ptp(along) > 2.5
    assert np.ptp(height - along**2 / 2) < 0.25 < np.ptp(height) / 2
    for slope in (-1, 1):
        exact = np.outer([-slope, 1], [-slope, 1]) / 0.2**2 + np.diag([1, 0])
        assert result.metric([slope, 0.5]) == pytest.approx(exact, rel=0.3)
    assert len(result.to_json(nonlinear=True)["local"]["curves"]) == 2
    assert sum(len(axes.lines) for axes in result.figure().axes) >= 4


def test_prior_defaults_for_store_and_is_required_for_chain(cli, tmp_path):
    with StoreBuilder(tmp_path / "run.zarr") as builder:
        builder.run_batches([200]).add_round(0)
    code, out, _ = cli("components", builder.path, "--params", "omega_m", "sigma_8", "--json")
    best = json.loads(out)["components"][0]
    assert code == 0
    assert best["exponents"] == pytest.approx({"omega_m": 0.5, "sigma_8": 1}, abs=0.03)
    assert best["improvement"] > 100
    code, _, err = cli("components", chains.write_getdist(tmp_path))
    assert code == 2
    assert "--prior" in err


def test_swapped_prior_and_posterior_give_warning():
    wide = sample_lensing_pair()[1]
    assert "swapped" in compute_components([wide, wide ** [0.5, 0.7]]).warnings[0]
