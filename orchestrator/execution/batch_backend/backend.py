"""The `ExecutorBackend` for Slurm, and single simulations that belong to no store."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from lensloop.orchestrator.errors import InputError, RunError
from lensloop.orchestrator.execution.batch_backend import slurm
from lensloop.orchestrator.execution.batch_backend.executor import SlurmExecutor, cancel_run_jobs
from lensloop.orchestrator.execution.batch_backend.files import get_name_prefix
from lensloop.orchestrator.execution.processes.worker import SimulationRequest
from lensloop.orchestrator.execution.protocol import Executor
from lensloop.orchestrator.execution.work_directory import WorkDirectory, resolve_parent_directory
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")


@dataclass(frozen=True)
class SlurmBackend:
    """Runs each simulation as a Slurm job. `ExecutorBackend` documents the methods."""

    address: str | None
    """The Ray address that the user gave, which is an error."""
    max_jobs: int | None
    """None uses `simulator.slurm.max_jobs`."""
    work_directory: Path | None = None

    @property
    def is_remote(self) -> bool:
        return True

    def validate_address(self) -> None:
        if self.address:
            raise InputError(f"address is {self.address!r}, but [simulator.slurm] needs no Ray cluster; remove one")
        slurm.require_slurm_commands()

    def validate_resources(self, spec: SimulatorSpec) -> None:
        slurm.validate_options(slurm.build_resource_options(spec.table))

    def start_executor(self, spec: SimulatorSpec, durations: Sequence[float], notify: Callable[[], None]) -> Executor:
        assert self.work_directory
        max_jobs = self.max_jobs or spec.table["slurm"]["max_jobs"]
        return SlurmExecutor(spec, WorkDirectory(self.work_directory), max_jobs, bool(durations), notify)


def stop_run_jobs(work: WorkDirectory) -> str:
    """Stop the driver that uses `work`, if one is running, cancel its jobs, and return the pattern of their names."""
    slurm.require_slurm_commands()
    try:
        if work.root.exists():
            work.stop_file.touch()  # Otherwise the driver would submit the rows again.
        cancel_run_jobs(work)
    except (OSError, slurm.SchedulerError) as error:
        raise RunError(f"cannot cancel the jobs: {error}; run `lensloop stop` again") from None
    return f"{get_name_prefix(work)}*"


def simulate_as_job(spec: SimulatorSpec, request: SimulationRequest) -> Outcome:
    """Run one simulation as a job, and wait for it. After a kill, a call with equal arguments adopts that job.

    Args:
        spec: The simulator and its resources.
        request: The simulation.
    """
    slurm.require_slurm_commands()
    table = {key: value for key, value in spec.table.items() if key != "slurm"}
    survey = {name: sha256(values.tobytes()).hexdigest() for name, values in spec.survey.items()}
    functions = {name: sha256(content).hexdigest() for name, content in spec.sources.functions.items()}
    parent = resolve_parent_directory(spec.sources.directory, table["work_directory"])
    identity = [table, spec.summaries, survey, spec.sources.hashes, functions, request.params, request.seed]
    work = WorkDirectory(WorkDirectory.get_root(parent, "simulation", identity) / "0")
    work.create({})
    logger.warning("waiting for one simulation as a Slurm job, whose files are in %s", work.root)
    wake_event = threading.Event()
    executor = SlurmExecutor(spec.with_snapshot(is_local=False), work, 1, False, wake_event.set)
    try:
        executor.submit_requests([request], 0)
        executor.set_start_limit(math.inf)
        wake_event.wait()
    finally:
        executor.close(timeout=1.0)
    if executor.error:
        raise executor.error
    work.remove_root()
    return executor.collect_outcomes()[0]
