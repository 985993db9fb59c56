import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special
from scipy.spatial import distance

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.round import learn_round
from lensloop.learners.settings import AcquisitionSettings
from tests.support.inputs import toy_problems
from tests.support.inputs.toy_problems import SIGMA, TRUTH


@pytest.fixture(scope="module")
def finished_run():
    return toy_problems.run_loop(toy_problems.make_task(), toy_problems.simulate_linear, 200)


def propose_next_batch(finished_run, **acquisition):
    task = replace(toy_problems.make_task(), acquisition=AcquisitionSettings(**acquisition))
    return learn_round(task, finished_run[0], finished_run[0].theta[:0], 40, finished_run[1][-1]).arrays["proposals"][1]


def test_rounds_converge_to_exact_posterior(finished_run):
    assert toy_problems.is_exact(finished_run[1][-1]) and finished_run[1][-1].attrs["converged"]
    assert not finished_run[1][0].attrs["converged"]
    assert json.loads(json.dumps(finished_run[1][-1].attrs, allow_nan=False))["check"]["coverage"]["passed"]


def test_shuffled_simulations_give_prior(finished_run):
    simulations = finished_run[0]
    shuffled = toy_problems.simulate_around_truth(
        200, simulate=lambda theta, rng: rng.permutation(simulations.summary[:, 0])
    )
    record = toy_problems.fit_final_round(toy_problems.make_task(), shuffled)
    assert not toy_problems.is_exact(record) and toy_problems.draw_samples(record).std(0).min() > 0.3


def test_round_is_deterministic_and_does_not_recompile(finished_run, caplog):
    first = propose_next_batch(finished_run)
    with jax.log_compiles():
        np.testing.assert_array_equal(propose_next_batch(finished_run), first)
        toy_problems.fit_final_round(toy_problems.make_task(), toy_problems.simulate_around_truth(333))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("rule", "is_near"),
    [("expected_gain", True), ("disagreement", True), ("posterior", True), ("tempered", True), ("prior", False)],
)
def test_batch_follows_acquisition_rule_without_duplicates(finished_run, rule, is_near):
    theta = propose_next_batch(finished_run, rule=rule)
    near_fraction = np.mean(np.linalg.norm(theta - TRUTH, axis=1) < 12 * SIGMA)
    assert (0.8 < near_fraction < 1) if is_near else near_fraction < 0.3
    # The expected gain may put two seeds close together, where the other rules space their points evenly.
    min_separation = 0 if rule == "expected_gain" else 0.05 * SIGMA
    assert theta.shape == (40, 2) and abs(theta).max() <= 1 and distance.pdist(theta).min() > min_separation


def acquire_constant_point(candidates, count):
    return np.full((count, 2), 0.5)


def test_user_acquisition_rule_is_imported(finished_run):
    np.testing.assert_array_equal(
        propose_next_batch(finished_run, rule=f"{__name__}:acquire_constant_point", exploration=0), 0.5
    )
    with pytest.raises(LearnerError, match="cannot be imported"):
        propose_next_batch(finished_run, rule="nowhere:rule")


def test_restored_likelihood_reproduces_stored_posterior(finished_run):
    points = TRUTH + SIGMA * np.random.default_rng(0).uniform(-6, 6, (20_000, 2))
    likelihood = Likelihood(toy_problems.BOX, finished_run[1][-1], toy_problems.OBSERVED).log_prob
    weights, samples = special.softmax(likelihood(points)), toy_problems.draw_samples(finished_run[1][-1])
    np.testing.assert_allclose(weights @ points, samples.mean(0), atol=0.06 * SIGMA)
    np.testing.assert_allclose(np.sqrt(weights @ (points - weights @ points) ** 2), samples.std(0), rtol=0.05)
    assert likelihood(np.array([[1.5, 0.0]])) == -np.inf


def test_new_prior_reuses_simulations(finished_run):
    space = ParameterSpace({"a": Parameter(normal=(TRUTH[0] + SIGMA, SIGMA)), "b": Parameter(uniform=(-1, 1))})
    a = (
        toy_problems.draw_samples(
            toy_problems.fit_final_round(toy_problems.make_task(space=space), finished_run[0]), space
        )[:, 0]
        - TRUTH[0]
    ) / SIGMA
    assert (a.mean(), a.std()) == pytest.approx((0.5, 0.5**0.5), abs=0.2)


def test_bimodal_posterior_keeps_both_modes():
    def simulate_bimodal(theta, rng):
        return toy_problems.simulate_linear(np.column_stack([theta[:, 0] ** 2, theta[:, 1]]), rng)

    simulations, rounds = toy_problems.run_loop(toy_problems.make_task(), simulate_bimodal, 200)
    assert (
        0.3 < np.mean(toy_problems.draw_samples(rounds[-1])[:, 0] > 0) < 0.7
        and 0.25 < np.mean(simulations.theta[-60:, 0] > 0) < 0.75
    )


def test_correlated_realisations_do_not_narrow_posterior():
    simulations = toy_problems.simulate_around_truth(100)
    copies = simulations.summary + 0.05 * np.random.default_rng(1).standard_normal((100, 30, 24))
    assert toy_problems.is_exact(
        toy_problems.fit_final_round(
            toy_problems.make_task(), toy_problems.make_simulations(simulations.theta, copies)
        ),
        0.8,
        (0.8, 1.6),
    )


def test_nuisance_parameter_widens_posterior():
    space = ParameterSpace(dict(toy_problems.BOX.entries) | {"bias": Parameter(normal=(0, 2 * SIGMA), nuisance=True)})

    def simulate_with_bias(theta, rng):
        return toy_problems.simulate_linear(theta[:, :2] + theta[:, 2:] * [1, 0], rng)

    samples = toy_problems.draw_samples(
        toy_problems.run_loop(toy_problems.make_task(space=space), simulate_with_bias, 200)[1][-1], space
    )
    np.testing.assert_allclose(samples.std(0) / SIGMA, [5**0.5, 1], rtol=0.25)


def test_failure_region_is_avoided_and_reported():
    def simulate_with_failures(theta, rng):
        return np.where(theta[:, :1] > TRUTH[0] + SIGMA, np.nan, toy_problems.simulate_linear(theta, rng))

    simulations, rounds = toy_problems.run_loop(toy_problems.make_task(), simulate_with_failures, 300)
    assert toy_problems.is_exact(rounds[-1], 0.6) and 0.05 < rounds[-1].attrs["failure_mass"] < 0.4
    assert np.mean(simulations.realisations[-100:] == 0) < 0.15


def test_random_failures_give_zero_failure_mass():
    simulations = toy_problems.simulate_around_truth(300)
    simulations.realisations[np.random.default_rng(0).random(300) < 0.1] = 0
    record = toy_problems.fit_final_round(toy_problems.make_task(), simulations)
    assert toy_problems.is_exact(record) and record.attrs["failure_mass"] == 0


def test_too_few_simulations_give_prior_batch_or_error():
    simulations = toy_problems.simulate_around_truth(10)
    assert learn_round(toy_problems.make_task(), simulations, simulations.theta[:0], 7, None).arrays["proposals"][
        1
    ].shape == (7, 2)
    with pytest.raises(LearnerError, match="10 simulations succeeded; a posterior needs at least 16"):
        toy_problems.fit_final_round(toy_problems.make_task(), simulations)


def test_offset_of_cheap_simulator_does_not_inflate_error():
    expensive, cheap = toy_problems.simulate_around_truth(48), toy_problems.simulate_around_truth(480, 1)
    theta, errors = np.concatenate([expensive.theta, cheap.theta]), []
    for offset in (0, 10):
        summary = np.concatenate([expensive.summary, cheap.summary + offset])
        simulations = toy_problems.make_simulations(theta, summary, np.arange(528) >= 48)
        attrs = toy_problems.fit_final_round(toy_problems.make_task(), simulations).attrs
        assert attrs["cheap_lead"] is not None
        errors.append(attrs["disagreement"])
    assert errors[1] == pytest.approx(errors[0], rel=0.3)


@pytest.mark.parametrize("is_informative", [True, False])
def test_cheap_simulations_are_used_if_informative_and_add_no_bias(is_informative):
    def simulate_cheap(theta, rng):
        return toy_problems.simulate_linear(is_informative * (1.1 * theta + 3 * SIGMA), rng)

    expensive, cheap = (
        toy_problems.simulate_around_truth(80),
        toy_problems.simulate_around_truth(800, 1, simulate_cheap),
    )
    theta, summary = np.concatenate([expensive.theta, cheap.theta]), np.concatenate([expensive.summary, cheap.summary])
    record = toy_problems.fit_final_round(
        toy_problems.make_task(), toy_problems.make_simulations(theta, summary, np.arange(880) >= 80)
    )
    assert (
        toy_problems.is_exact(record, 0.6, (0.75, 1.4)) and (record.attrs["cheap_lead"] is not None) == is_informative
    )
    assert record.attrs["check"]["simulations"] == 80
    # Negative control: treating the cheap rows as expensive ones biases the posterior.
    assert not toy_problems.is_exact(
        toy_problems.fit_final_round(toy_problems.make_task(), toy_problems.make_simulations(theta, summary)),
        0.6,
        (0.75, 1.4),
    )
