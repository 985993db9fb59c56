"""The interface between the driver and whatever runs its simulations.

A simulation is identified by its row, whose parameters and seed never change. The contract lets simulations outlive
the driver, as batch jobs do:

- Each driver submits every pending row, including those that an earlier driver submitted. An executor that still has
  a job or a result for such a row adopts it instead of starting another.
- A result is durable only once `acknowledge_rows` names its row. Until then, such an executor keeps its own copy.
- `close` ends this driver's use of the executor. It cancels only the simulations that no later driver could adopt.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lensloop.orchestrator.execution.learner import Learner
from lensloop.orchestrator.execution.processes.worker import SimulationRequest
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome


class RunningSimulation(NamedTuple):
    """One entry of the heartbeat's `running`."""

    row: int
    worker_name: str
    start_time: float
    """Unix time, in seconds."""


class JobActivity(NamedTuple):
    """The heartbeat's `jobs`."""

    queued_count: int
    node_hours: float
    """Spent on the rows that have no outcome yet."""


@dataclass(frozen=True)
class ExecutorActivity:
    """What an executor is doing, for monitors and for the detection of stragglers."""

    ready_worker_count: int = 0
    running_simulations: tuple[RunningSimulation, ...] = ()
    jobs: JobActivity | None = None
    """None unless the simulations are batch jobs."""
    elapsed_seconds: Mapping[int, float] = field(default_factory=dict)
    """By row, how long it had run when it was last observed. A row whose simulator is still loading is absent."""


class Executor(Protocol):
    """Runs one driver's simulations, lowest row first, and retries those lost to infrastructure failures.

    Only the driver's main thread calls it, so no method may wait for a simulation or a scheduler.
    """

    @property
    def planned_worker_count(self) -> int | None:
        """Number of concurrent simulations to plan batches for; None until it is known."""

    @property
    def started_count(self) -> int:
        """Number of submitted rows that are running or have an outcome."""

    @property
    def activity(self) -> ExecutorActivity:
        """The latest snapshot of workers and running simulations."""

    @property
    def error(self) -> BaseException | None:
        """The error that stopped the executor, which the driver raises. A failed simulation is an outcome instead."""

    def submit_requests(self, requests: Sequence[SimulationRequest], future_row_count: int) -> None:
        """Queue simulations. Each yields exactly one outcome.

        Args:
            requests: One per pending row.
            future_row_count: Number of rows that later rounds will submit, for which idle workers may be kept.
        """

    def set_start_limit(self, limit: float) -> None:
        """Allow simulations to start. None starts before the first call of this method.

        Args:
            limit: Dispatch pauses while `started_count` is at least this; it may be infinite.
        """

    def collect_outcomes(self) -> list[Outcome]:
        """Return the outcomes that have arrived since the last call."""

    def acknowledge_rows(self, rows: Sequence[int]) -> None:
        """Allow the executor to delete what it keeps of some rows.

        Args:
            rows: Indices of rows whose collected outcomes have been stored, or rejected so that they must run again.
        """

    def create_learner(self, cpus: int, gpus: float) -> Learner | None:
        """Return a learner on a node with GPUs, or None if the learner should run on the driver's machine.

        Args:
            cpus: Size of the learner's thread pools.
            gpus: Number of GPUs that it needs.
        """

    def stop_dispatch(self) -> None:
        """Start no more simulations, and make the outcomes that have arrived available to `collect_outcomes`."""

    def release_workers(self) -> None:
        """Begin to free all resources, without waiting. Every row has an outcome, and no more will be submitted."""

    def close(self, timeout: float) -> None:
        """Disconnect, and free the resources that cannot outlive the driver.

        Args:
            timeout: Maximum time to wait for an orderly shutdown, in seconds.
        """


class ExecutorBackend(Protocol):
    """Where a run's simulations go. Creating one starts nothing, so input is validated before a store exists."""

    @property
    def is_remote(self) -> bool:
        """Whether the user named a cluster, whose nodes may have programs and GPUs that this machine lacks."""

    def validate_address(self) -> None:
        """Raise `InputError` if the cluster is unreachable."""

    def validate_resources(self, spec: SimulatorSpec) -> None:
        """Raise `InputError` if it is already known that no worker can have the resources that it needs.

        Args:
            spec: The simulator and its resources.
        """

    def start_executor(self, spec: SimulatorSpec, durations: Sequence[float], notify: Callable[[], None]) -> Executor:
        """Return an executor without waiting for it to connect.

        Args:
            spec: The simulator and its resources.
            durations: Seconds that the run's earlier successes took, for the automatic timeout.
            notify: Wakes the driver. Any thread may call it when outcomes, an error or the worker count are ready.
        """
