"""A run's progress, throughput and remaining time."""

from dataclasses import dataclass

import numpy as np

from lensloop.orchestrator.state.batch_jobs import JobSummary, summarise_jobs
from lensloop.orchestrator.state.budget import count_unspent_rows
from lensloop.orchestrator.state.poller import StorePoller
from lensloop.storage.layout import Status

RECENT_ROW_COUNT = 2000
RECENT_WAIT_COUNT = 3
WINDOW_SECONDS = 600.0
WINDOW_SIMULATIONS = 5
"""Throughput is averaged over WINDOW_SECONDS, or over this many simulation durations if that is longer."""


@dataclass(frozen=True)
class ThroughputStats:
    """Cheap simulations count only towards `busy_count`."""

    done_count: int
    failed_count: int
    total_count: int
    """The rows that the run will have at its end, imports included."""
    busy_count: int
    worker_count: int
    median_seconds: float | None
    """The duration of recent simulations."""
    rate: float | None
    """Simulations per second: over the window while the driver is alive, and otherwise over the whole run."""
    remaining_seconds: float | None
    """Until the last simulation ends, with a typical wait for each remaining fit."""
    elapsed_seconds: float | None
    """From the start of the first simulation to the end of the last."""
    jobs: JobSummary | None
    """None unless the simulations are Slurm jobs."""

    @property
    def finished_count(self) -> int:
        return self.done_count + self.failed_count


def measure_throughput(poller: StorePoller) -> ThroughputStats:
    """Compute the statistics as of the last poll of `poller`."""
    manifest, now = poller.reader.manifest, poller.poll_time
    is_expensive = ~manifest.is_cheap
    status, is_timed = poller.status[is_expensive], poller.is_timed & is_expensive
    starts, ends = poller.start_times[is_timed], poller.end_times[is_timed]
    done_count, failed_count = int(np.sum(status == Status.DONE)), int(np.sum(status == Status.FAILED))
    total_count = len(status) + (0 if manifest.finished else count_unspent_rows(manifest, poller.reader.config.budget))
    unfinished_count, running = total_count - done_count - failed_count, poller.running
    median = rate = remaining = elapsed = None
    if len(starts):
        # Failures are often instantaneous, so they predict little about a running simulation.
        durations = (ends - starts)[-RECENT_ROW_COUNT:]
        successful = durations[poller.status[is_timed][-RECENT_ROW_COUNT:] == Status.DONE]
        median = float(np.median(successful if successful.size else durations))
        elapsed = float(ends.max() - starts.min())
        if poller.state != "running":
            rate = len(starts) / elapsed if elapsed > 0 else None
        else:
            is_this_driver = ends >= poller.heartbeat["started"]
            running_starts = np.array([entry.start_time for entry in running if is_expensive[entry.row]])
            times = starts[is_this_driver], ends[is_this_driver], running_starts
            rate = compute_recent_rate(*times, median, now)[0]
            remaining = _estimate_remaining_seconds(poller, times, median, unfinished_count)
    # A heartbeat lags the store. A worker whose reported row has finished has taken the next, if one is pending.
    reported_count = len(poller.heartbeat.get("running", ())) if poller.state == "running" else 0
    busy_count = min(reported_count, int(np.sum(poller.status == Status.PENDING)))
    worker_count = max(poller.heartbeat.get("workers", 0) if poller.state == "running" else 0, busy_count)
    columns = {"status": poller.status, "started": poller.start_times, "finished": poller.end_times}
    jobs = summarise_jobs(poller.reader, poller.heartbeat, columns.__getitem__)
    return ThroughputStats(
        done_count, failed_count, total_count, busy_count, worker_count, median, rate, remaining, elapsed, jobs
    )


def _estimate_remaining_seconds(
    poller: StorePoller, times: tuple[np.ndarray, np.ndarray, np.ndarray], median_seconds: float, unfinished_count: int
) -> float | None:
    """Estimate the time for `unfinished_count` simulations. The other arguments are as in `compute_recent_rate`.

    A wait for a fit recurs once per round, not once per simulation. So the rate is measured on a clock that stops
    during such waits, and they are added separately.
    """
    wait_starts, wait_ends = _find_fit_waits(poller)
    knots = np.column_stack([wait_starts, wait_ends]).ravel()
    waited_seconds = np.repeat(np.r_[0, np.cumsum(wait_ends - wait_starts)], 2)[1:-1]

    def remove_waits(values: np.ndarray) -> np.ndarray:
        return np.subtract(values, np.interp(values, np.maximum.accumulate(knots), waited_seconds))

    starts, ends, running_starts = map(remove_waits, times)
    now = float(remove_waits(np.array(poller.poll_time)))
    rate, partial_count = compute_recent_rate(starts, ends, running_starts, median_seconds, now)
    if not rate or unfinished_count <= 0:
        return None
    # More workers cannot shorten the last simulation.
    minimum = median_seconds + (0 if unfinished_count > len(running_starts) else float(running_starts.max()) - now)
    # The first fit also imports and compiles, and the last wait is the present one.
    recurring_waits = (wait_ends - wait_starts)[1:-1][-RECENT_WAIT_COUNT:]
    schedule = poller.reader.manifest.schedule
    fit_count = sum(size > 0 for _, size in schedule["steps"]) if schedule else 0
    wait_seconds = fit_count * float(np.median(recurring_waits)) if recurring_waits.size else 0.0
    return max((unfinished_count - partial_count) / rate, minimum) + wait_seconds


def _find_fit_waits(poller: StorePoller) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of the periods in which this driver's workers had no row, in Unix seconds.

    There is one before each of its batches but the first, and one that ends now. Any may have zero length.
    """
    is_timed = poller.is_timed & (poller.end_times >= poller.heartbeat["started"])
    starts, ends = np.where(is_timed, poller.start_times, np.inf), np.where(is_timed, poller.end_times, -np.inf)
    for entry in poller.running:
        starts[entry.row], ends[entry.row] = entry.start_time, poller.poll_time
    boundaries = np.array([entry["start"] for entry in poller.reader.manifest.rounds if entry["size"]], int)
    wait_starts = np.r_[-np.inf, np.maximum.accumulate(ends)][boundaries]
    wait_ends = np.minimum.accumulate(starts[::-1])[::-1][boundaries]
    is_known = np.isfinite(wait_starts) & np.isfinite(wait_ends)
    is_waiting = is_timed.any() and not poller.running
    wait_starts = np.r_[wait_starts[is_known], ends.max() if is_waiting else poller.poll_time]
    return wait_starts, np.maximum(wait_starts, np.r_[wait_ends[is_known], poller.poll_time])


def compute_recent_rate(
    starts: np.ndarray, ends: np.ndarray, running_starts: np.ndarray, median_seconds: float, now: float
) -> tuple[float | None, float]:
    """Compute the throughput over the window. Times are Unix times in seconds.

    Each simulation counts by the fraction of it inside the window, so the rate is steady when workers finish together.

    Args:
        starts: The start of each finished simulation, (simulation,).
        ends: The end of each finished simulation, (simulation,).
        running_starts: The start of each running simulation.
        median_seconds: The expected duration of a running simulation.
        now: The end of the window.

    Returns:
        Simulations per second, or None without data; and the sum of the running simulations' completed fractions.
    """
    durations = np.r_[ends - starts, np.maximum(median_seconds, now - running_starts)] + 1e-6
    all_starts, all_ends = np.r_[starts, running_starts], np.r_[ends + 1e-6, np.full(len(running_starts), now)]
    window_start = max(now - max(WINDOW_SECONDS, WINDOW_SIMULATIONS * median_seconds), all_starts.min(initial=now))
    fractions = np.clip((all_ends - np.maximum(all_starts, window_start)) / durations, 0, 1)
    rate = float(fractions.sum() / (now - window_start)) if now > window_start and fractions.any() else None
    return rate, float(np.clip((now - running_starts) / durations[len(starts) :], 0, 1).sum())
