"""The likelihood of a stored round, for a linear problem whose likelihood is known."""

from functools import cache

import jax
import numpy as np
import pytest
from numpyro import distributions, factor, sample
from numpyro.infer.util import log_density
from scipy import special

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.parameters import ParameterSpace
from tests.support.inputs import toy_problems
from tests.support.inputs.toy_problems import BOX, OBSERVED, SIGMA, SLOPES, TRUTH


@cache
def fit_record():
    return toy_problems.fit_final_round(toy_problems.make_task(), toy_problems.simulate_around_truth(200))


@pytest.fixture
def likelihood():
    return Likelihood(BOX, fit_record(), OBSERVED)


def test_log_prob_is_normalised_in_summaries(likelihood):
    rng = np.random.default_rng(0)
    # Mocks with 1.5 times the noise have Gaussian summaries, and serve as an importance proposal.
    mocks = OBSERVED + 1.5 * rng.standard_normal((8000, len(OBSERVED)))
    summaries = likelihood.compress(mocks)
    covariance, offsets = np.cov(summaries.T), summaries - summaries.mean(0)
    log_proposal = -np.vecdot(offsets @ np.linalg.inv(covariance), offsets) / 2
    log_proposal -= np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    assert np.mean(np.exp(likelihood.log_prob(TRUTH, mocks) - log_proposal)) == pytest.approx(1, abs=0.05)


def test_prior_average_equals_stored_evidence(likelihood):
    offsets = np.linspace(-8, 8, 81) * SIGMA
    values = likelihood.log_prob({"a": TRUTH[0] + offsets[:, None], "b": TRUTH[1] + offsets})
    log_evidence = special.logsumexp(values) + np.log((offsets[1] - offsets[0]) ** 2 / 4)
    assert values.shape == (81, 81) and log_evidence == pytest.approx(fit_record().attrs["log_evidence"], abs=0.02)


def test_other_vector_moves_peak(likelihood):
    offsets = np.linspace(-4, 4, 161)
    points = TRUTH + SIGMA * offsets[:, None] * [1, 0]
    np.testing.assert_allclose(likelihood.log_prob(points, OBSERVED), likelihood.log_prob(points))
    shifted = OBSERVED + 2 * SIGMA * SLOPES[0]
    assert offsets[np.argmax(likelihood.log_prob(points, shifted))] == pytest.approx(2, abs=0.3)


def test_vector_outside_trained_region_is_reported_once(likelihood, caplog):
    mocks = toy_problems.simulate_linear(np.tile(TRUTH, (300, 1)), np.random.default_rng(1))
    assert not likelihood.is_outside(mocks).any() and not likelihood.is_outside()
    likelihood.log_prob(TRUTH, mocks[0])
    assert not caplog.records
    # The second differs only in a direction that the compressor discards.
    jacobian = likelihood.compress(OBSERVED + np.eye(len(OBSERVED))) - likelihood.compress()
    distant = [np.array([-0.9, 0.9]) @ SLOPES, OBSERVED + 300 * np.linalg.svd(jacobian.T)[2][-1]]
    assert likelihood.is_outside(distant).all()
    for _ in range(2):
        assert np.isfinite(likelihood.log_prob(TRUTH, distant[0]))
    assert len(caplog.records) == 1 and "outside the region" in caplog.text


def test_fixed_parameter_is_inserted(likelihood):
    conditional = Likelihood(BOX, fit_record(), OBSERVED, ParameterSpace({**BOX.entries, "a": 0.25}))
    assert conditional.names == ("b",)
    assert conditional.log_prob([-0.2]) == pytest.approx(likelihood.log_prob([0.25, -0.2]))


def test_jax_form_matches_and_differentiates_in_numpyro_model(likelihood):
    mock, point = OBSERVED + SIGMA * SLOPES[1], TRUTH + SIGMA

    def run_model():
        theta = {name: sample(name, distributions.Uniform(-1, 1)) for name in "ab"}
        factor("lensing", likelihood.jax_log_prob(theta, mock))

    evaluate = jax.jit(jax.value_and_grad(lambda a: log_density(run_model, (), {}, {"a": a, "b": point[1]})[0]))
    value, gradient = evaluate(point[0])
    below, centre, above = likelihood.log_prob(point + np.outer([-1e-5, 0, 1e-5], [1, 0]), mock)
    assert value == pytest.approx(centre - np.log(4), abs=1e-3)
    assert gradient == pytest.approx((above - below) / 2e-5, rel=1e-3)
    assert jax.jit(likelihood.jax_log_prob)(np.array([1.5, 0])) == likelihood.log_prob([1.5, 0]) == -np.inf


@pytest.mark.parametrize(
    ("theta", "data", "cause"),
    [
        ([[0, 0, 0]], None, "columns a, b"),
        ({"a": 0}, None, "has no b"),
        ([0, 0], OBSERVED[1:], "24 features"),
        ([0, 0], OBSERVED * np.nan, "finite"),
        (np.zeros((3, 2)), np.tile(OBSERVED, (2, 1)), "broadcast"),
    ],
)
def test_invalid_argument_error_names_cause(likelihood, theta, data, cause):
    with pytest.raises(LearnerError, match=cause):
        likelihood.log_prob(theta, data)
