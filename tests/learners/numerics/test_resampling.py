import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from lensloop.learners.numerics.resampling import (
    compute_effective_sample_size,
    find_tempering_exponent,
    resample_multinomial,
    resample_systematic,
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 100), min_size=1, max_size=20).filter(any), st.integers(1, 500), st.integers(0, 2**31))
def test_systematic_counts_are_within_one_of_expectation(weights, count, seed):
    weights = np.array(weights, float)
    counts = np.bincount(resample_systematic(weights, count, np.random.default_rng(seed)), minlength=len(weights))
    assert np.all(abs(counts - count * weights / weights.sum()) < 1)


def test_multinomial_counts_follow_weights():
    weights = np.array([1.0, 2.0, 7.0])
    counts = np.bincount(resample_multinomial(np.cumsum(weights), (100, 50), np.random.default_rng(0)).ravel())
    assert stats.chisquare(counts, 500 * weights).pvalue > 0.01
    # Negative control: other weights are rejected.
    assert stats.chisquare(counts, 500 * np.array([1.0, 2.5, 6.5])).pvalue < 1e-6


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(2, 12), st.integers(0, 2**31))
def test_tempering_exponent_gives_requested_sample_size(log_scale, seed):
    log_likelihood = -(10**log_scale) * np.random.default_rng(seed).standard_normal(200) ** 2
    exponent = find_tempering_exponent(np.zeros(200), log_likelihood, 100)
    assert compute_effective_sample_size(special.softmax(exponent * log_likelihood)) == pytest.approx(100, abs=1)
