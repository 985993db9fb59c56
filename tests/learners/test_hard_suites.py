"""Suites as they really come: shared seeds, repeated points, corrupt rows and odd designs."""

from dataclasses import replace

import numpy as np
import pytest

from lensloop.learners.checks.verdict import VerdictContext, list_reasons
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from tests.support.inputs import toy_problems
from tests.support.inputs.toy_problems import BOX, SIGMA, SLOPES, TRUTH, draw_samples, is_exact, make_task

NUISANCE_SPACE = ParameterSpace(dict(BOX.entries) | {"bias": Parameter(normal=(0, 2 * SIGMA), nuisance=True)})


def fit_suite(theta, summary, seeds=None, task=None):
    simulations = replace(toy_problems.make_simulations(theta, summary), seeds=seeds)
    return toy_problems.fit_final_round(task or make_task(), simulations)


def join_reasons(record, **context):
    return " ".join(list_reasons(record.attrs["check"], VerdictContext(**context)))


def simulate_fixed_seed_suite(fiducial_count):
    """120 points share 80% of their noise variance. Runs with their own seeds follow, all at one point."""
    rng = np.random.default_rng(0)
    theta = np.r_[sample_prior_sobol(BOX, 120, 0), np.tile(TRUTH + SIGMA, (fiducial_count, 1))]
    seeds = np.r_[np.zeros(120, int), 1 + np.arange(fiducial_count)]
    shared = rng.standard_normal((1 + fiducial_count, 24))
    shared[0] = 1.5 * SIGMA * SLOPES[0] + shared[0] - shared[0] @ np.linalg.pinv(SLOPES) @ SLOPES
    return theta, theta @ SLOPES + 0.8**0.5 * shared[seeds] + 0.2**0.5 * rng.standard_normal((len(theta), 24)), seeds


def test_single_seed_is_not_publishable():
    assert "share 1 seed" in join_reasons(fit_suite(*simulate_fixed_seed_suite(0)))


def test_fixed_seed_suite_with_independent_runs_is_exact():
    theta, summary, seeds = simulate_fixed_seed_suite(60)
    record = fit_suite(theta, summary, seeds)
    assert is_exact(record) and not join_reasons(record)
    assert record.attrs["check"]["matched"]["correlation"] == pytest.approx(0.8, abs=0.12)
    # Negative control: the same rows, taken as independent.
    assert not is_exact(fit_suite(theta, summary))


@pytest.mark.parametrize("seed_count", [5, 100])
def test_undeclared_repeated_noise_is_detected(seed_count):
    theta, noise = sample_prior_sobol(BOX, 100, 0), np.random.default_rng(0).standard_normal((seed_count, 24))
    labels = np.random.default_rng(1).permutation(100) % seed_count
    record = fit_suite(theta, theta @ SLOPES + noise[labels], np.full(100, -1))
    assert record.attrs["check"]["seeds"] == seed_count
    assert ("repeated noise" in join_reasons(record)) == (seed_count == 5)


@pytest.mark.parametrize("factor", [0, 10, 1e8])
def test_corrupt_rows_are_named_and_left_out(factor):
    simulations, corrupt = toy_problems.simulate_around_truth(150), [3, 70, 71, 140]
    simulations.summary[:] += 10
    simulations.summary[corrupt] *= factor
    record = toy_problems.fit_final_round(make_task(toy_problems.OBSERVED + 10), simulations)
    assert record.attrs["check"]["outliers"] == corrupt and is_exact(record)


def test_outliers_stay_if_observation_is_one_of_them():
    simulations = toy_problems.simulate_around_truth(150)
    assert toy_problems.fit_final_round(make_task(), simulations).attrs["check"]["outliers"] == []
    simulations.summary[[70, 140]] += 30
    record = toy_problems.fit_final_round(make_task(toy_problems.OBSERVED + 30), simulations)
    assert record.attrs["check"]["outliers"] == []


def fit_nuisance_suite(bias, repeat_count=1):
    points = toy_problems.simulate_around_truth(len(bias)).theta
    theta = np.repeat(np.c_[points, bias], repeat_count, axis=0)
    summary = toy_problems.simulate_linear(theta[:, :2] + theta[:, 2:] * [1, 0], np.random.default_rng(1))
    return fit_suite(theta, summary, task=make_task(space=NUISANCE_SPACE))


@pytest.mark.parametrize(("offset", "count", "repeat_count"), [(0, 200, 1), (1.2, 200, 1), (0, 25, 8)])
def test_nuisance_values_are_brought_to_prior(offset, count, repeat_count):
    bias = 2 * SIGMA * (offset + (1 + offset / 3) * np.random.default_rng(0).standard_normal(count))
    record = fit_nuisance_suite(bias, repeat_count)
    samples = (draw_samples(record, NUISANCE_SPACE)[:, 0] - TRUTH[0]) / SIGMA / 5**0.5
    assert abs(samples.mean()) < 0.35 and samples.std() == pytest.approx(1, abs=0.2)
    assert record.attrs["check"]["redrawn_nuisance"] == (["bias"] if offset or repeat_count > 1 else [])


def test_nuisance_values_that_miss_prior_are_refused():
    with pytest.raises(LearnerError, match=r"parameters\.bias .* cover \d+% of its prior"):
        fit_nuisance_suite(np.linspace(0, SIGMA, 40))


@pytest.mark.parametrize("is_outside", [True, False])
def test_mass_outside_diagonal_design_is_reported(is_outside):
    rng = np.random.default_rng(0)
    along, across = rng.uniform(-0.6, 0.6, 100), rng.uniform(-0.1, 0.1, 100) + 0.25 * (not is_outside)
    theta = np.c_[along + across, along - across]
    record = fit_suite(theta, toy_problems.simulate_linear(theta, rng))
    assert (record.attrs["check"]["outside_mass"] > 0.5) == is_outside == ("outside the design" in join_reasons(record))


@pytest.mark.parametrize("failure_rate", [0.01, 0.2])
def test_failures_near_posterior_block_publication_unless_random(failure_rate):
    simulations = toy_problems.simulate_around_truth(200)
    simulations.realisations[:: round(1 / failure_rate)] = 0
    record = toy_problems.fit_final_round(make_task(), simulations)
    assert ("failures_are_random" in join_reasons(record)) == (failure_rate > 0.05)
    assert not join_reasons(record, failures_are_random=True)


def test_kink_at_posterior_is_resolved(monkeypatch):
    def simulate_kink(theta, rng):
        return toy_problems.simulate_linear(theta + 2 * np.maximum(theta - TRUTH, 0) * [1, 0], rng)

    def measure_offset():
        record = toy_problems.fit_final_round(make_task(), toy_problems.simulate_around_truth(300, 0, simulate_kink))
        # The posterior is half a Gaussian of width 1 below the kink, and half of one of width 1/3 above it.
        return abs((draw_samples(record)[:, 0].mean() - TRUTH[0]) / SIGMA + np.sqrt(2 / np.pi) * 2 / 3)

    offset = measure_offset()
    monkeypatch.setattr("lensloop.learners.data.mean_model.MAX_HINGE_AXES", 0)
    monkeypatch.setattr("lensloop.learners.numerics.basis.MAX_DEGREE", 2)
    assert offset < 0.15 < measure_offset()


def test_reported_error_matches_true_error():
    reported, true = [], []
    for seed in range(8):
        observed = toy_problems.simulate_linear(TRUTH[None], np.random.default_rng([1, seed]))[0]
        attrs = toy_problems.fit_final_round(make_task(observed), toy_problems.simulate_around_truth(80, seed)).attrs
        reported.append([attrs["check"]["errors"][name] for name in "ab"])
        true.append(([attrs["posterior"][name]["mean"] for name in "ab"] - observed @ np.linalg.pinv(SLOPES)) / SIGMA)
    assert 0.7 < np.sqrt(np.mean(np.square(reported)) / np.mean(np.square(true))) < 1.7
