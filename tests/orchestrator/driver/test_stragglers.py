"""Which rows a round waits for, on a simulated clock."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.campaign.schedule import compute_default_lag, plan_steps
from tests.support.schedule_model import compute_queue_utilisation, sample_durations, simulate_run

deterministic = settings(derandomize=True, max_examples=15, deadline=None, database=None)
run_sizes = given(st.integers(0, 1000), st.integers(16, 200), st.integers(2, 16))


def list_planned_rounds(budget, worker_count, lag=None):
    lag = compute_default_lag(worker_count, budget) if lag is None else lag
    return [(step, ()) for step in plan_steps(budget, 2, 0, worker_count, lag)]


def test_utilisation_with_stragglers_is_near_that_of_plain_queue():
    rng, utilisations = np.random.default_rng(0), []
    for _ in range(10):
        durations = sample_durations(rng, 256, 60.0)
        runs = [simulate_run(durations, 16, 2.0, detects_stragglers=detects) for detects in (True, False)]
        utilisations.append([compute_queue_utilisation(durations, 16), *(run.utilisation for run in runs)])
    queue, detecting, waiting = np.sum(utilisations, axis=0)
    assert detecting > 0.9 * queue > waiting


@deterministic
@run_sizes
def test_rounds_follow_plan_without_stragglers(seed, budget, worker_count):
    rng = np.random.default_rng(seed)
    for durations in (rng.uniform(40, 110, budget), rng.lognormal(-3, 1.5, budget).clip(max=3.5)):
        assert simulate_run(durations, worker_count).rounds == list_planned_rounds(budget, worker_count)


@deterministic
@run_sizes
def test_rounds_follow_plan_with_zero_lag(seed, budget, worker_count):
    durations = sample_durations(np.random.default_rng(seed), budget, 60.0, 0.05, 5)
    assert simulate_run(durations, worker_count, lag=0).rounds == list_planned_rounds(budget, worker_count, 0)


@deterministic
@run_sizes
def test_each_round_trains_on_planned_number_of_rows(seed, budget, worker_count):
    durations = sample_durations(np.random.default_rng(seed), budget, 60.0, 0.1, 10)
    rounds, planned_rounds = simulate_run(durations, worker_count).rounds, list_planned_rounds(budget, worker_count)
    for (step, skipped_rows), (planned_step, _) in zip(rounds, planned_rounds, strict=True):
        assert (step.training_row_count - len(skipped_rows), step.batch_size) == planned_step
    assert rounds[-1] == ((budget, 0), ())


def test_first_call_of_worker_is_compared_with_other_first_calls():
    durations = np.r_[10.0, 25.0, np.full(62, 0.1)]
    assert simulate_run(durations, 2).rounds == list_planned_rounds(64, 2)
    durations[1] = 40.0
    assert simulate_run(durations, 2).rounds[1].skipped_rows == (1,)
