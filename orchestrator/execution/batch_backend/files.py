"""The files through which a driver and its jobs communicate, and from which the next driver continues.

They are in the work directory, which only its owner can read or write, and never in a store.
"""

import dataclasses
import hashlib
import json
import math
import os
import pickle
import secrets
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from lensloop.orchestrator.execution.limits import RetryState
from lensloop.orchestrator.execution.processes.subprocess_proxy import MAX_OUTPUT_BYTES
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, WorkerReport
from lensloop.orchestrator.execution.work_directory import WorkDirectory, write_file_atomically
from lensloop.simulators.runner import SimulatorSpec


class JobInput(NamedTuple):
    """What a job simulates."""

    spec_path: Path
    """The `SimulatorSpec`, which all jobs of one driver share."""
    request: SimulationRequest
    timeout: float
    """The seconds that remain of `simulator.timeout`."""


@dataclass(frozen=True)
class JobFiles:
    """The directory of one job, which has the job's name."""

    path: Path

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def receipt(self) -> Path:
        return self.path / "receipt.txt"

    @property
    def log(self) -> Path:
        return self.path / "output.log"

    def write_input(self, job_input: JobInput, cpus: float) -> None:
        """Create the directory, with `job_input` and a batch script for ranks that have `cpus` CPUs each."""
        self.path.mkdir(parents=True)
        write_file_atomically(self.path / "input.pickle", pickle.dumps(job_input))
        command = shlex.join([sys.executable, "-P", "-m", f"{__package__}.job", str(self.path)])
        # From Slurm 22.05, srun does not inherit sbatch's --cpus-per-task.
        lines = ["#!/bin/sh", 'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-' + str(math.ceil(cpus)) + '}"']
        write_file_atomically(self.script, os.fsencode("\n".join([*lines, f"exec {command}\n"])))

    def read_input(self) -> tuple[SimulatorSpec, JobInput]:
        """Return the simulator, and what `write_input` was given."""
        job_input = pickle.loads((self.path / "input.pickle").read_bytes())
        return pickle.loads(job_input.spec_path.read_bytes()), job_input

    def revoke_input(self) -> None:
        """Make the job exit even if Slurm does not cancel it. Its end then counts as no interruption of the row."""
        (self.path / "input.pickle").unlink(missing_ok=True)

    def is_revoked(self) -> bool:
        """Return whether the input was revoked, or the directory removed. Any other error raises `OSError`."""
        try:
            (self.path / "input.pickle").stat()
        except FileNotFoundError:
            return True
        return False

    def write_elapsed_seconds(self, seconds: float) -> None:
        """Record the job's run time, `seconds`, which Slurm's list drops minutes after the job's end."""
        write_file_atomically(self.path / "seconds.txt", str(seconds).encode())

    def read_elapsed_seconds(self) -> float:
        """Return the last recorded run time; 0 if the job has not started."""
        return float(_read_optional_file(self.path / "seconds.txt") or 0)

    def write_report(self, report: WorkerReport) -> None:
        """Save `report`, the job's result."""
        write_file_atomically(self.path / "report.pickle", pickle.dumps(report))

    def read_report(self) -> WorkerReport | None:
        """Return the job's result, if it has one."""
        content = _read_optional_file(self.path / "report.pickle")
        return pickle.loads(content) if content else None

    def read_log_tail(self) -> str:
        """Return the end of what the job and Slurm have printed."""
        return _read_optional_file(self.log)[-MAX_OUTPUT_BYTES:].decode(errors="replace")


@dataclass
class RowRecord:
    """The history of one row's jobs. It is saved before each submission, so no job exists that it does not name."""

    directory: Path
    job_name: str | None = None
    """The job that is being submitted, is in the queue, or has ended and not been examined."""
    job_count: int = 0
    """The earlier jobs that ran."""
    failure_count: int = 0
    """The earlier jobs in which the simulator failed."""
    seconds: float = 0.0
    """The run time of the earlier jobs."""
    retry: RetryState = field(default_factory=RetryState)
    has_other_files: bool = False
    """Whether the simulator's files have changed since the job's submission, with `--same-simulator`."""

    @classmethod
    def read(cls, work: WorkDirectory, row: int) -> Self:
        """Return the record of the row with index `row` in `work`, or an empty one."""
        directory = work.get_row_directory(row) / "jobs"
        values = json.loads(_read_optional_file(directory / "record.json") or "{}")
        return cls(directory, **values | {"retry": RetryState(**values.get("retry", {}))})

    @property
    def job_files(self) -> JobFiles | None:
        return JobFiles(self.directory / self.job_name) if self.job_name else None

    def save(self) -> Self:
        """Write the record durably, and return it."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if name != "directory"}
        write_file_atomically(self.directory / "record.json", json.dumps(values).encode())
        return self


def get_name_prefix(work: WorkDirectory) -> str:
    """Return the start of the name of each job of the run that owns `work`."""
    return f"lensloop-{work.run_id}-"


def make_job_name(work: WorkDirectory, row: int) -> str:
    """Return a new name for a job of the row with index `row` in `work`."""
    return f"{get_name_prefix(work)}{row}-{secrets.token_hex(4)}"


def parse_job_row(name: str) -> int:
    """Return the index of the row of the job `name`."""
    return int(name.split("-")[2])


def write_spec(work: WorkDirectory, spec: SimulatorSpec) -> Path:
    """Save `spec` in `work`, beside those that earlier drivers' jobs still need, and return its path."""
    content = pickle.dumps(dataclasses.replace(spec, work_directory=work.path))
    path = work.path / f"simulator-{hashlib.sha256(content).hexdigest()[:16]}.pickle"
    if not path.exists():
        write_file_atomically(path, content)
    return path


def _read_optional_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
