"""Start a round without the simulations that take far longer than the others.

A straggler is judged against a threshold that ordinary jitter does not reach, so a run without stragglers follows its
schedule exactly, whatever the timing.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.execution.protocol import ExecutorActivity
from lensloop.storage.layout import Status

STRAGGLER_FACTOR = 3.0
"""A straggler has run for this many times the median duration."""
MIN_STRAGGLER_SECONDS = 4.0
"""Waiting this long costs little, and a loaded machine can delay any simulation by seconds."""


class DueRound(NamedTuple):
    """A round that can start now."""

    step: Step
    skipped_rows: tuple[int, ...] = ()
    """The unfinished rows below `step.training_row_count`, which the round treats as pending."""


def find_due_round(state: CampaignState, activity: ExecutorActivity) -> DueRound | None:
    """Return the next round if each of its training rows has finished or is a straggler that a later row replaces.

    The round thus trains on as many expensive rows as planned. The final fit, and every round under `lag = 0`, has no
    later rows, and so waits for all.

    Args:
        state: An unfinished run with a schedule.
        activity: The executor's latest snapshot.
    """
    if step := state.get_next_step():
        return DueRound(step)
    manifest, columns, is_finished = state.manifest, state.columns, state.status != Status.PENDING
    assert manifest.schedule
    if not (manifest.schedule["lag"] and state.unspent_budget):
        return None
    step = Step(*manifest.schedule["steps"][0])
    awaited_rows = np.flatnonzero(~is_finished[: step.training_row_count]).tolist()
    if any(activity.elapsed_seconds.get(row, 0.0) < MIN_STRAGGLER_SECONDS for row in awaited_rows):
        return None
    is_expensive = columns["fidelity"][: manifest.rows] == 0
    finished_counts = np.cumsum(is_finished & is_expensive)
    last_row = int(np.searchsorted(finished_counts, np.sum(is_expensive[: step.training_row_count])))
    if last_row == manifest.rows or not _are_stragglers(awaited_rows, columns, activity):
        return None
    row_count = max(step.training_row_count, last_row + 1)
    return DueRound(Step(row_count, step.batch_size), tuple(np.flatnonzero(~is_finished[:row_count]).tolist()))


def _are_stragglers(rows: list[int], columns: Mapping[str, np.ndarray], activity: ExecutorActivity) -> bool:
    worker_names = {running.row: running.worker_name for running in activity.running_simulations}
    durations = columns["finished"] - columns["started"]
    is_timed = (columns["status"] == Status.DONE) & (columns["round"] >= 0) & np.isfinite(durations)
    for fidelity in np.unique(columns["fidelity"][rows]):
        samples = np.flatnonzero(is_timed & (columns["fidelity"] == fidelity))
        if not samples.size:
            return False
        # A worker's first call may compile code or fill a cache, so it is compared with the other workers' first.
        samples = samples[np.argsort(columns["started"][samples])]
        warm_workers, first_indices = np.unique(columns["worker"][samples], return_index=True)
        warm_names, median = set(warm_workers.tolist()), np.median(durations[samples])
        first_call_median = max(median, np.median(durations[samples[first_indices]]))
        for row in rows:
            typical_duration = median if worker_names[row] in warm_names else first_call_median
            if columns["fidelity"][row] == fidelity and (
                activity.elapsed_seconds[row] < STRAGGLER_FACTOR * typical_duration
            ):
                return False
    return True
