import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lensloop.learners.analysis.importance import ImportanceSampler
from lensloop.learners.analysis.likelihood import WrappedLikelihood
from lensloop.learners.analysis.posteriors import estimate_posterior
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import Parameter, ParameterSpace


def make_sampler(parameter_count):
    space = ParameterSpace({f"p{index}": Parameter(uniform=(-1, 1)) for index in range(parameter_count)})
    return ImportanceSampler(Coordinates(space))


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(1, 12), st.integers(0, 1000))
def test_moments_and_evidence_match_truncated_gaussian(parameter_count, seed):
    rng, sampler = np.random.default_rng(seed), make_sampler(parameter_count)
    centre, width = rng.uniform(-1, 1, parameter_count), 10 ** rng.uniform(-2.5, 0.5, parameter_count)
    low, high = (-1 - centre) / width, (1 - centre) / width
    samples = sampler.sample_posterior(lambda points: stats.norm.logpdf(points, centre, width).sum(1), 1000, rng)
    prior = sampler.sample_posterior(lambda points: np.zeros(len(points)), 1000, rng)
    mean, variance = stats.truncnorm.stats(low, high, centre, width)
    assert np.all(abs(samples.weights @ samples.points - mean) < 0.15 * np.sqrt(variance))
    expected = np.log((stats.norm.cdf(high) - stats.norm.cdf(low)) / 2).sum()
    assert samples.log_normaliser - prior.log_normaliser == pytest.approx(expected, abs=0.1)


def test_separated_narrow_modes_keep_their_weights():
    def evaluate(points):
        modes = [stats.norm.logpdf(points, sign * 0.5, 0.01).sum(1) for sign in (-1, 1)]
        return np.logaddexp(modes[0], np.log(2) + modes[1])[None]

    likelihood = WrappedLikelihood(None, np.zeros(1), None, evaluate)
    samples = estimate_posterior(likelihood, make_sampler(3), 800, np.random.default_rng(0))
    assert samples.weights @ (samples.points[:, 0] > 0) == pytest.approx(2 / 3, abs=0.08)
