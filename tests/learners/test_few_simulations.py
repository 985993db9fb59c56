"""Matched seeds, an approximate covariance, fast parameters and a pool of candidates, in the learner alone."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg

from lensloop.learners.acquisition.proposals import design_batch
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations
from lensloop.learners.round import learn_round
from tests.support.inputs import toy_problems
from tests.support.inputs.toy_problems import BOX, SIGMA, SLOPES, TRUTH, make_task

MATCHED_SEED = 7


def run_campaign(task, simulate, sizes=(16, 10, 14)):
    """Return the simulations and the last record. `simulate(points, seed)` gives one row for each of its points."""
    batch = design_batch(task, sizes[0], np.random.default_rng(0), np.empty((0, len(task.space.names))))
    theta, rows, seeds, fast, record = [], [], [], [], None
    for size in [*sizes[1:], 0]:
        for index, point in enumerate(batch["proposals"][1]):
            is_matched = "proposal_matched" in batch and batch["proposal_matched"][1][index]
            seeds.append(MATCHED_SEED if is_matched else 100 + len(theta))
            theta.append(point)
            fast.append(batch["proposal_fast"][1][index] if task.space.fast else np.empty((1, 0)))
            slow = point[: len(point) - len(task.space.fast)]
            rows.append(simulate(np.c_[np.tile(slow, (len(fast[-1]), 1)), fast[-1]], seeds[-1]))
        counts = np.full(len(rows), len(rows[0]))
        simulations = Simulations(np.array(theta), np.array(rows), counts, None, np.array(seeds), np.array(fast))
        record = learn_round(task, simulations, simulations.theta[:0], size, record)
        batch = record.arrays
    return simulations, record


def simulate_curved(points, seed):
    noise = np.random.default_rng(seed).standard_normal((len(points), 24))
    return (points + 0.3 * (points[:, ::-1] - TRUTH[::-1]) ** 2) @ SLOPES + noise


def test_matched_seed_is_kept_only_where_noise_cancels():
    task = replace(make_task(), matched_seed=MATCHED_SEED)
    record = run_campaign(task, simulate_curved)[1]
    assert toy_problems.is_exact(record, 0.6, (0.7, 1.4)) and record.attrs["check"]["matched"]["correlation"] > 0.95
    simulations, record = run_campaign(
        task, lambda points, seed: simulate_curved(points, [seed, zlib.crc32(points.tobytes())])
    )
    assert record.attrs["check"]["matched"]["correlation"] < 0.5 and np.sum(simulations.seeds[16:] == MATCHED_SEED) <= 4


def test_approximate_covariance_is_used_only_if_it_predicts_noise():
    rng = np.random.default_rng(0)
    mixing = linalg.qr(rng.standard_normal((24, 24)))[0] * np.geomspace(0.05, 3, 24)
    simulations = toy_problems.simulate_around_truth(
        40, 0, lambda theta, rng: toy_problems.simulate_linear(theta, rng) @ mixing.T
    )

    def fit_with(covariance):
        task = replace(make_task(toy_problems.OBSERVED @ mixing.T), covariance=covariance)
        return toy_problems.fit_final_round(task, simulations)

    # The scale of the approximation does not matter, since the simulations set the width.
    right, wrong, absent = fit_with(5 * mixing @ mixing.T), fit_with((mixing @ mixing.T)[::-1, ::-1]), fit_with(None)
    assert right.attrs["check"]["approximate_covariance"] and toy_problems.is_exact(right, 0.6, (0.75, 1.4))
    assert wrong.attrs["check"]["approximate_covariance"] is False and not toy_problems.is_exact(
        absent, 0.6, (0.75, 1.4)
    )
    assert wrong.attrs["posterior"]["a"]["std"] == pytest.approx(absent.attrs["posterior"]["a"]["std"], rel=0.15)


def test_fast_parameter_is_inferred_and_its_draws_follow_posterior():
    space = ParameterSpace(dict(BOX.entries) | {"b": Parameter(uniform=(-1, 1), fast=True)})

    def simulate_stages(points, seed):
        rng = np.random.default_rng(seed)
        return points @ SLOPES + 0.6 * rng.standard_normal(24) + 0.8 * rng.standard_normal((len(points), 24))

    task = replace(make_task(space=space), matched_seed=MATCHED_SEED, fast_draws=12)
    simulations, record = run_campaign(task, simulate_stages)
    assert toy_problems.is_exact(record)
    first, last = (np.median(abs(draws - TRUTH[1])) for draws in (simulations.fast[:16], simulations.fast[-14:]))
    assert last < 4 * SIGMA < first


def test_candidates_are_proposed_once_and_near_posterior():
    pool = np.r_[sample_prior_sobol(BOX, 300, 1), [[2.0, 0.0]]]
    simulations, _ = run_campaign(replace(make_task(), candidates=np.r_[pool, pool]), simulate_curved)
    proposed = set(map(tuple, simulations.theta))
    assert len(proposed) == 40 and proposed <= set(map(tuple, pool[:-1]))
    distance = np.linalg.norm(simulations.theta - TRUTH, axis=1)
    assert np.median(distance[16:]) < 0.7 * np.median(distance[:16])
    with pytest.raises(LearnerError, match="has 20 unused rows"):
        design_batch(replace(make_task(), candidates=pool[:20]), 24, np.random.default_rng(0), pool[:0])


def test_run_simulates_where_posterior_lies_outside_design():
    rng = np.random.default_rng(0)
    theta = rng.uniform([-1, -1], [-0.3, 1], (40, 2))
    simulations = toy_problems.make_simulations(theta, toy_problems.simulate_linear(theta, rng))
    record = learn_round(make_task(), simulations, theta[:0], 20, None)
    assert record.attrs["check"]["outside_mass"] > 0.9
    assert np.mean(record.arrays["proposals"][1][:, 0] > 0) > 0.7
