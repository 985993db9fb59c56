"""The fit check, Gaussian statistics, effective sample size and burn-in detection."""

import numpy as np
import pytest
from scipy import stats

from lensloop.learners.interpret import gaussian
from lensloop.learners.interpret.burn_in import detect_burn_in
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.interpret.shift import check_fit
from tests.support.inputs import chains


def test_fit_check_rejects_wrong_bulk_or_tail():
    ranks = np.random.default_rng(0).random(10_000)
    assert check_fit(ranks, 10_000, 30, 27).passed
    assert not check_fit(ranks**1.3, 10_000, 30, 27).passed
    assert not check_fit(ranks, 10_000, 120, 27).passed


def make_exact_samples(mean, covariance):
    """Return samples whose moments are exactly `mean` and `covariance`."""
    steps = np.linalg.cholesky(covariance).T * np.sqrt(len(mean))
    return Samples.from_unweighted(mean + np.r_[steps, -steps])


def test_gaussian_statistics_follow_chi_squared_under_shared_prior():
    """The second experiment does not measure the third parameter, so it cannot update that one."""
    rng, prior, values = np.random.default_rng(0), make_exact_samples(np.zeros(3), np.eye(3)), []
    precisions = np.array([[1.0, 3.0, 9.0], [2.0, 1.0, 0.0]])
    for _ in range(600):
        pulls = precisions * rng.standard_normal(3) + np.sqrt(precisions) * rng.standard_normal((2, 3))
        pairs = zip([*pulls, pulls.sum(0)], [*precisions, precisions.sum(0)], strict=True)
        first, second, joint = (make_exact_samples(pull / (1 + p), np.diag(1 / (1 + p))) for pull, p in pairs)
        result = gaussian.compute_q_dm(first, second, prior), gaussian.compute_q_udm(first, joint)
        assert [statistic.dof for statistic in result] == [3, 2]
        values.append([*(statistic.value for statistic in result), gaussian.compute_q_dm(first, second).value])
    q_dm, q_udm, without_prior = (
        stats.kstest(column, stats.chi2(dof).cdf).pvalue
        for column, dof in zip(np.transpose(values), (3, 2, 3), strict=True)
    )
    assert min(q_dm, q_udm) > 0.01
    assert without_prior < 1e-3


def test_effective_size_matches_autocorrelation_time():
    assert Samples.from_unweighted(
        chains.sample_markov(50_000, 0, autocorrelation=0.9)[0]
    ).effective_size == pytest.approx(50_000 / 19, rel=0.2)


@pytest.mark.parametrize("seed", range(20))
def test_stationary_chain_has_no_burn_in(seed):
    points, level = chains.sample_markov(5200, seed, autocorrelation=0.97)
    assert detect_burn_in(level[200:], points[200:]) < 250


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_burn_in_detection_accepts_huge_and_missing_values():
    values = np.random.default_rng(0).standard_normal((200, 2))
    assert 40 <= detect_burn_in(np.r_[np.full(40, -1e308), values[40:, 0]], values) <= 60
    assert detect_burn_in(values[:, 0], 1e308 * np.sign(values)) == 0
    assert detect_burn_in(np.full(200, np.nan), values) == 0
