"""Invariants of the schedule and of the rows' seeds."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.campaign.schedule import add_cheap_rows, compute_default_lag, plan_steps
from lensloop.orchestrator.config.seeds import generate_mock_seed, generate_row_seeds

deterministic = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@deterministic
@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(0, 5000), st.integers(1, 10**4))
def test_plan_spends_budget_and_trains_only_on_earlier_rows(budget, parameter_count, existing_row_count, worker_count):
    lag = compute_default_lag(worker_count, budget)
    *steps, final_step = plan_steps(budget, parameter_count, existing_row_count, worker_count, lag)
    assert final_step == (existing_row_count + budget, 0)
    row_count = existing_row_count
    for index, step in enumerate(steps):
        assert step.training_row_count == row_count - (lag if index else 0)
        assert step.batch_size >= min(worker_count, budget // 4) and step.batch_size > 0
        row_count += step.batch_size
    assert row_count == existing_row_count + budget


@deterministic
@given(st.integers(0, 10**4), st.integers(0, 500), st.integers(1, 100), st.integers(0, 300), st.integers(0, 20))
def test_cheap_rows_preserve_expensive_rows_of_each_round(budget, existing_row_count, worker_count, lag, ratio):
    expensive_steps = plan_steps(budget, 2, existing_row_count, worker_count, lag)
    steps = add_cheap_rows(expensive_steps, ratio)
    is_cheap = np.concatenate(
        [
            np.zeros(existing_row_count),
            *(np.repeat([1, 0], [ratio * step.batch_size, step.batch_size]) for step in expensive_steps),
        ]
    )
    assert [step.batch_size for step in steps] == [(1 + ratio) * step.batch_size for step in expensive_steps]
    assert [np.sum(is_cheap[: step.training_row_count] == 0) for step in steps] == [
        step.training_row_count for step in expensive_steps
    ]
    assert steps[-1].training_row_count == len(is_cheap)


@deterministic
@given(st.integers(0, 2**31 - 1), st.integers(1, 3000))
def test_row_seeds_differ_from_existing_and_mock_seeds(seed, count):
    original_seeds = generate_row_seeds(seed, count, np.zeros(0, int))
    imported = original_seeds[count // 2 :]  # As from another store with the same seed, without its first rows.
    seeds = np.concatenate([imported, generate_row_seeds(seed, count, imported), [generate_mock_seed(seed)]])
    assert len(set(seeds)) == len(imported) + count + 1
    assert 0 <= seeds.min() <= seeds.max() < 2**31
