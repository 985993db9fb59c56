"""Slurm's commands. QToolKit builds the queries and parses the replies; this module adds timeouts and receipts."""

import enum
import math
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qtoolkit.core.exceptions import CommandFailedError, OutputParsingError
from qtoolkit.io.slurm import SlurmIO

from lensloop.orchestrator.errors import InputError

COMMAND_TIMEOUT_SECONDS = 60
_IO = SlurmIO()
_END_STATE_PATTERN = re.compile(
    "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT"
)
_QUEUE_FULL_PATTERN = re.compile(r"SubmitJob|temporarily|queue full|try again")
"""As in QOSMaxSubmitJobPerUserLimit, AssocGrpSubmitJobsLimit, and the replies at MaxJobCount."""
_NO_REPLY_PATTERN = re.compile(r"Unable to contact|timed out|Zero Bytes|Communication|[Cc]onnection")
_RECEIPT_SCRIPT = f'set -C; exec >"$0" 2>&1; timeout -k 5 {COMMAND_TIMEOUT_SECONDS} sbatch "$@"; echo "exit $?"'
"""With `set -C` the shell exits if the receipt exists, so only one of two submitting processes calls sbatch."""
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE")


class SchedulerError(Exception):
    """A command failed, and may succeed later."""


class Job(NamedTuple):
    """One job in Slurm's list."""

    id: str
    state: str
    """As squeue's manual spells it, such as PENDING or TIMEOUT."""
    seconds: float
    """How long it has run."""

    @property
    def has_ended(self) -> bool:
        return bool(_END_STATE_PATTERN.fullmatch(self.state))

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "COMPLETING", "SIGNALING", "RESIZING", "STAGE_OUT")


class Submission(enum.Enum):
    """What became of a call of sbatch."""

    ACCEPTED = enum.auto()
    DEFERRED = enum.auto()
    """Refused because the queue is full."""
    REJECTED = enum.auto()
    UNKNOWN = enum.auto()
    """Still running, killed, or unanswered, so that the job may exist."""


class Receipt(NamedTuple):
    """The result of a call of sbatch."""

    submission: Submission
    message: str


def require_slurm_commands() -> None:
    """Raise `InputError` unless this machine has the commands that the executor needs."""
    for name in ("sbatch", "squeue", "scancel", "timeout"):
        if not shutil.which(name):
            raise InputError(f"simulator.slurm needs {name}, which is not on PATH; run lensloop on a login node")


def build_resource_options(table: Mapping[str, Any], *, is_cheap: bool = False) -> list[str]:
    """Return sbatch's options for one simulation. Unlike `#SBATCH` lines, they override `SBATCH_*` variables.

    Args:
        table: `[simulator]`, with its defaults.
        is_cheap: Whether the job runs `[cheap_simulator]`, which gets one rank.
    """
    slurm, memory_gb = table["slurm"], table["memory_gb"]
    if memory_gb and "model" in table:
        memory_gb = 1.25 * memory_gb + 1  # It may be an estimate of the arrays alone, and Slurm enforces it.
    values = {
        "nodes": 1 if is_cheap else slurm["nodes"],
        "ntasks": 1 if is_cheap else slurm["ranks"] or slurm["nodes"],
        "cpus-per-task": math.ceil(table["cpus"]),
        "gpus-per-node": math.ceil(table["gpus"]),
        "mem": memory_gb and f"{math.ceil(memory_gb * 1e9 / 2**20)}M",
        **{key: slurm[key] for key in ("time", "partition", "account", "qos")},
        "export": "ALL",
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *slurm["options"]]


def validate_options(options: list[str]) -> None:
    """Raise `InputError` if Slurm would reject a job with sbatch's `options`. No job is submitted."""
    try:
        result = _run_command(["sbatch", "--test-only", *options, "--wrap=true"])
    except SchedulerError as error:
        raise InputError(f"simulator.slurm: {error}; check that Slurm is running") from None
    if _classify_reply(result.returncode, result.stderr) in (Submission.REJECTED, Submission.UNKNOWN):
        raise make_rejection_error(result.stderr)


def make_rejection_error(message: str) -> InputError:
    """Return the error for a job that sbatch refused with `message`."""
    return InputError(f"Slurm refused the job: {' '.join(message.split())}. Correct [simulator.slurm]")


def submit_job(options: list[str], name: str, script: Path, log: Path, receipt: Path) -> None:
    """Call sbatch, unless that has been done. The call completes even if this process is killed.

    Args:
        options: From `build_resource_options`.
        name: The job's unique name.
        script: The batch script, whose directory is the job's working directory.
        log: The job's output file.
        receipt: The file that records the call, for `read_receipt`.
    """
    pattern = str(log).replace("%", "%%")
    paths = [f"--chdir={script.parent}", f"--output={pattern}", f"--error={pattern}", str(script)]
    # The executor decides on reruns, from the checkpoint's progress.
    arguments = [*options, f"--job-name={name}", "--no-requeue", *paths]
    _run_command(["sh", "-c", _RECEIPT_SCRIPT, str(receipt), *arguments], COMMAND_TIMEOUT_SECONDS + 10)


def read_receipt(path: Path) -> Receipt | None:
    """Return what `submit_job` has recorded in the file `path`, or None if sbatch has not been called."""
    try:
        text = path.read_text(errors="replace")
    except FileNotFoundError:
        return None
    if not (match := re.fullmatch(r"(.*)exit (\d+)\n", text, re.DOTALL)):
        return Receipt(Submission.UNKNOWN, text.strip())
    return Receipt(_classify_reply(int(match[2]), match[1]), match[1].strip())


def list_jobs(name_prefix: str) -> dict[str, Job]:
    """Return this user's jobs whose names start with `name_prefix`, by name, with those that ended minutes ago."""
    command = _IO.get_jobs_list_cmd(None, str(os.getuid()))
    # Without --all, squeue omits the jobs of hidden partitions.
    result = _run_command(["sh", "-c", f"{command} --all --states=all"])
    lines = [line for line in result.stdout.splitlines() if name_prefix in line]
    try:
        jobs = _IO.parse_jobs_list_output(result.returncode, "\n".join(lines), result.stderr)
    except (CommandFailedError, OutputParsingError) as error:
        raise SchedulerError(" ".join(str(error).split()) or "squeue's output is invalid") from None
    return {
        str(job.name): Job(str(job.job_id), job.sub_state.name, job.runtime or 0)
        for job in jobs
        if job.sub_state and str(job.name).startswith(name_prefix)
    }


def cancel_jobs(job_ids: Collection[str]) -> None:
    """Cancel the jobs `job_ids`, with one command."""
    if job_ids and (result := _run_command(["scancel", "--quiet", *job_ids])).returncode:
        raise SchedulerError(f"scancel failed: {result.stderr.strip()}")


def _classify_reply(exit_code: int, message: str) -> Submission:
    if not exit_code:
        return Submission.ACCEPTED
    if exit_code == 124 or exit_code > 127 or _NO_REPLY_PATTERN.search(message):  # 124 is that of `timeout`.
        return Submission.UNKNOWN
    return Submission.DEFERRED if _QUEUE_FULL_PATTERN.search(message) else Submission.REJECTED


def _run_command(command: list[str], timeout: float = COMMAND_TIMEOUT_SECONDS) -> subprocess.CompletedProcess[str]:
    # These variables would filter the list, or change what a submission or a cancellation does.
    prefixes: tuple[str, ...] = (
        "SQUEUE_",
        "SCANCEL_",
        "SBATCH_ARRAY_INX",
        "SBATCH_WAIT=",
        "SBATCH_CLUSTERS",
        "RAY_AUTH_TOKEN",
    )
    # If the driver is itself a job, srun in a simulation's job would inherit the driver's resources.
    prefixes += ("SLURM_", "SRUN_CPUS_PER_TASK") * ("SLURM_JOB_ID" in os.environ)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _CONNECTION_VARIABLES or not f"{name}=".startswith(prefixes)
    }
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=timeout,
            start_new_session=True,  # Ctrl-C must not interrupt a submission.
        )
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"Slurm did not reply within {timeout:g} s") from None
