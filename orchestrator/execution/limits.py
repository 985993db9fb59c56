"""Limits on retries, time and local workers, which do not depend on the backend."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.cgroups import read_cgroup_limits
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome

MAX_ATTEMPTS = 3
"""Attempts of a simulation or a fit whose worker keeps being lost."""
TIMEOUT_FACTOR = 20
MIN_TIMEOUT_SECONDS = 300.0
TIMEOUT_SAMPLE_SIZE = 4
EXTENSION_FACTOR = 15
MAX_EXTENSION_SECONDS = 86_400.0


@dataclass
class RetryState:
    """Decides whether an interrupted row runs again: always if its checkpoint has advanced, and otherwise twice."""

    checkpoint_digest: str = ""
    stalled_count: int = 0
    """Consecutive interruptions that left the checkpoint unchanged."""

    @property
    def may_retry(self) -> bool:
        return self.stalled_count < MAX_ATTEMPTS

    def record_interruption(self, checkpoint_digest: str) -> None:
        """Count one interruption, after which the row's checkpoint has `checkpoint_digest`, or "" if there is none."""
        has_advanced = checkpoint_digest not in ("", self.checkpoint_digest)
        self.checkpoint_digest, self.stalled_count = checkpoint_digest, 0 if has_advanced else self.stalled_count + 1


def count_local_workers(spec: SimulatorSpec) -> int:
    """Return how many workers fit the CPUs and the memory that this process may use. Raise `InputError` if none does.

    Args:
        spec: The simulator and its resources.
    """
    limits = read_cgroup_limits()
    cpu_limit = max(1, int(min(os.process_cpu_count() or 1, limits.cpus) / spec.table["cpus"]))
    if not (required_gb := spec.table["memory_gb"]):
        return cpu_limit
    if required_gb > (total_gb := min(psutil.virtual_memory().total, limits.memory_bytes) / 1e9):
        raise InputError(
            f"simulator.memory_gb is {required_gb:g}, and this machine has {total_gb:.1f} GB for this process; "
            "lower it, or run on a cluster with --address"
        )
    return min(cpu_limit, int(total_gb / required_gb))


class TimeoutPolicy:
    """Derives the time limit from a run's outcomes, unless `simulator.timeout` sets it.

    A slow point cannot be told from a hang until it finishes, so an overdue simulation gets an extension. Its success
    raises the limit for all others. Each one that fails shortens later extensions, which bounds the cost of hangs.

    Args:
        settings: The `[simulator]` table, with its defaults.
        durations: Seconds that the run's earlier expensive successes took.
    """

    def __init__(self, settings: Mapping[str, Any], durations: Sequence[float]) -> None:
        self._fixed_timeout, self._declared_seconds = settings["timeout"], settings["seconds"]
        self._success_count, self._max_duration = len(durations), max(durations, default=0.0)
        self._hang_count = 0

    @property
    def overdue_seconds(self) -> float:
        """The duration from which a simulation is overdue; infinite under a fixed timeout.

        It is `TIMEOUT_FACTOR` times the longest success or the declared cost, at least `MIN_TIMEOUT_SECONDS`, and
        longer while there are fewer than `TIMEOUT_SAMPLE_SIZE` successes.
        """
        sample_size = TIMEOUT_SAMPLE_SIZE if self._declared_seconds else min(self._success_count, TIMEOUT_SAMPLE_SIZE)
        if self._fixed_timeout or not sample_size:
            return math.inf
        seconds = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * max(self._max_duration, self._declared_seconds))
        return seconds * TIMEOUT_SAMPLE_SIZE / sample_size

    @property
    def timeout_seconds(self) -> float:
        """The duration at which a simulation is terminated."""
        extension = min(EXTENSION_FACTOR * self.overdue_seconds, MAX_EXTENSION_SECONDS) / (1 + self._hang_count)
        return self._fixed_timeout or self.overdue_seconds + extension

    def record_outcome(self, outcome: Outcome, *, is_cheap: bool) -> None:
        """Update the limits.

        Args:
            outcome: A simulation that has succeeded or failed.
            is_cheap: Whether it is of the cheap simulator, whose duration does not bound that of the expensive one.
        """
        duration = outcome.finished - outcome.started
        if outcome.summary is None:
            self._hang_count += duration >= self.overdue_seconds
        elif not is_cheap or duration >= self.overdue_seconds:
            self._success_count += 1
            self._max_duration = max(self._max_duration, duration)
