"""Run the driver's own scheduling decisions on a simulated clock, with no store, worker or learner."""

import heapq
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

from lensloop.orchestrator.campaign.schedule import compute_default_lag, plan_steps
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.driver.stragglers import find_due_round
from lensloop.orchestrator.execution.protocol import ExecutorActivity, RunningSimulation
from lensloop.storage.layout import COLUMNS, Manifest, Status

POLL_SECONDS = 0.25
SNAPSHOT_SECONDS = 1.0
"""The interval at which the Ray executor updates its activity."""


@dataclass
class ModelRun:
    utilisation: float
    rounds: list
    """The `DueRound` of each round, from the design to the final fit."""


def sample_durations(rng, count, seconds=1.0, slow_fraction=0.01, slow_factor=30):
    """Return `count` durations within 20% of `seconds`, of which `slow_fraction` are `slow_factor` times longer."""
    return seconds * rng.uniform(0.8, 1.2, count) * np.where(rng.random(count) < slow_fraction, slow_factor, 1)


def compute_queue_utilisation(durations, worker_count):
    """Return the utilisation of `worker_count` workers that take `durations` in order, and never wait for a round."""
    free_times = [0.0] * worker_count
    for duration in durations:
        heapq.heapreplace(free_times, free_times[0] + duration)
    return sum(durations) / worker_count / max(free_times)


def simulate_run(durations, worker_count, fit_seconds=0.0, lag=None, detects_stragglers=True):
    """Return the `ModelRun` of a two-parameter run, from its first simulation's start to its last one's end.

    Args:
        durations: Seconds for each row of the budget.
        worker_count: Number of workers.
        fit_seconds: The duration of each round's fit.
        lag: The value of `budget.lag`.
        detects_stragglers: If False, the executor reports no running simulation, so each round waits for its rows.
    """
    budget = len(durations)
    lag = compute_default_lag(worker_count, budget) if lag is None else lag
    columns = {
        name: np.full(budget, fill, object if dtype is str else dtype) for name, (dtype, fill) in COLUMNS.items()
    }
    columns["round"][:] = 0
    schedule = {"lag": lag, "steps": plan_steps(budget, 2, 0, worker_count, lag)}
    writer = SimpleNamespace(manifest=Manifest([], 0.0, schedule=schedule), columns=columns)
    state, rounds = CampaignState(writer, SimpleNamespace(budget=budget)), []
    free_workers, next_row = [(0.0, str(index)) for index in range(worker_count)], 0
    poll_seconds = max(POLL_SECONDS, np.median(durations) / 20)  # Finer steps would only cost time.
    now = 0.0
    while not rounds or rounds[-1].step.batch_size:
        columns["status"][columns["finished"] <= now] = Status.DONE
        activity = _build_activity(columns, now - now % SNAPSHOT_SECONDS) if detects_stragglers else ExecutorActivity()
        if not (due_round := find_due_round(state, activity)):
            now += poll_seconds
            continue
        now += fit_seconds * bool(rounds)
        rounds.append(due_round)
        manifest, size = writer.manifest, due_round.step.batch_size
        schedule = schedule | {"steps": schedule["steps"][1:]}
        writer.manifest = replace(
            manifest,
            rows=manifest.rows + size,
            rounds=[*manifest.rounds, {"size": size, "cheap": 0}],
            schedule=schedule,
        )
        for row in range(next_row, next_row := next_row + size):
            start_time, worker_name = max(free_workers[0][0], now), free_workers[0][1]
            columns["started"][row], columns["worker"][row] = start_time, worker_name
            columns["finished"][row] = start_time + durations[row]
            heapq.heapreplace(free_workers, (columns["finished"][row], worker_name))
    return ModelRun(sum(durations) / worker_count / columns["finished"].max(), rounds)


def _build_activity(columns, snapshot_time):
    rows = np.flatnonzero((columns["started"] <= snapshot_time) & (snapshot_time < columns["finished"])).tolist()
    running = tuple(RunningSimulation(row, columns["worker"][row], columns["started"][row]) for row in rows)
    elapsed_seconds = {entry.row: snapshot_time - entry.start_time for entry in running}
    return ExecutorActivity(len(running), running, elapsed_seconds=elapsed_seconds)
