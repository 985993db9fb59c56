"""The `ExecutorBackend` for Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lensloop.orchestrator.execution.limits import count_local_workers
from lensloop.orchestrator.execution.protocol import Executor
from lensloop.orchestrator.execution.ray_backend.addresses import require_reachable_head
from lensloop.orchestrator.execution.ray_backend.connection import needs_local_cluster
from lensloop.orchestrator.execution.ray_backend.executor import RayExecutor
from lensloop.simulators.runner import SimulatorSpec


@dataclass(frozen=True)
class RayBackend:
    """Runs simulations in Ray actors. `ExecutorBackend` documents the methods."""

    address: str | None
    """HOST:PORT of a head node, or "auto" in a job. None uses the program's own connection, or else a local cluster."""
    max_workers: int | None
    """None uses as many as fit."""
    work_directory: Path | None = None
    """Holds the rows' checkpoint directories."""

    @property
    def is_remote(self) -> bool:
        return bool(self.address)

    def validate_address(self) -> None:
        if self.address:
            require_reachable_head(self.address)

    def validate_resources(self, spec: SimulatorSpec) -> None:
        if needs_local_cluster(self.address):
            count_local_workers(spec)

    def start_executor(self, spec: SimulatorSpec, durations: Sequence[float], notify: Callable[[], None]) -> Executor:
        spec = replace(spec, work_directory=self.work_directory)
        return RayExecutor(spec, self.max_workers, self.address, durations, notify)
