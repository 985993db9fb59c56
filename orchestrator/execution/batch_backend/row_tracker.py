"""Follow one row through its jobs: submit one, find out how it ended, and decide whether another is needed."""

import dataclasses
import logging
import math
import sys
import time
from pathlib import Path

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.batch_backend import slurm
from lensloop.orchestrator.execution.batch_backend.files import JobFiles, JobInput, RowRecord, make_job_name
from lensloop.orchestrator.execution.batch_backend.slurm import Job, Receipt, Submission
from lensloop.orchestrator.execution.limits import MAX_ATTEMPTS
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, WorkerReport
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")

SETTLE_SECONDS = slurm.COMMAND_TIMEOUT_SECONDS + 30.0
"""A job that has neither a report nor a known interruption counts as lost after this long. That exceeds the time for
which a killed driver's sbatch may run, and the 60 s for which an NFS client may cache a file's absence."""
_MAX_STORED_ATTEMPTS = 2**15 - 1
_END_DESCRIPTIONS = {
    "CANCELLED": "was cancelled",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit (simulator.slurm.time)",
}


class RowTracker:
    """A row has at most one job at a time. Any method may raise `OSError`, and can then be called again.

    Args:
        work: The run's work directory, which may hold an earlier driver's record of the row.
        spec: The simulator and its resources.
        request: The row.
    """

    def __init__(self, work: WorkDirectory, spec: SimulatorSpec, request: SimulationRequest) -> None:
        self._work, self._table, self.request = work, spec.table, request
        self.record = RowRecord.read(work, request.row)
        self.job: Job | None = None
        """The current job, as Slurm last listed it."""
        self._is_own_job = False
        self._unexplained_since: tuple[float, float] | None = None
        """When the job was first found missing, and the run time that it had then recorded."""

    @property
    def node_seconds(self) -> float:
        """The cost of the row's jobs so far."""
        node_count = 1 if self.request.is_cheap else self._table["slurm"]["nodes"]
        return node_count * (self.record.seconds + (self.job.seconds if self.job else 0))

    def submit_job(self, spec_path: Path) -> Receipt:
        """Submit a job for a row that has none, with the simulator that is saved at `spec_path`."""
        name = make_job_name(self._work, self.request.row)
        timeout = max((self._table["timeout"] or math.inf) - self.record.seconds, 1)
        files = JobFiles(self.record.directory / name)
        files.write_input(JobInput(spec_path, self.request, timeout), self._table["cpus"])
        self.record = dataclasses.replace(self.record, job_name=name, has_other_files=False).save()
        self._is_own_job = True
        return self._call_sbatch(files)

    def examine_job(self, job: Job | None, *, has_success: bool) -> Outcome | None:
        """Return the row's outcome, if it has one. If the row needs another job, `record.job_name` becomes None.

        Args:
            job: The current job in Slurm's latest list; None if it is not there.
            has_success: Whether any simulation has succeeded. If not, a simulator that does not load is an error.
        """
        files, self.job = self.record.job_files, job
        assert files
        report = files.read_report()
        if report and report.finished and report.finished[0].summary is not None:
            return self._complete_outcome(report.finished[0], files)
        if job and not job.has_ended:
            self._unexplained_since = None
            return None
        if job and job.state == "FAILED" and self.record.job_count and not files.read_elapsed_seconds():
            message = (
                f"job {job.id} failed before lensloop started in it. The compute nodes need {sys.executable}, and must "
                f"share {self._work.root}; set simulator.work_directory if they do not\n{files.read_log_tail()}"
            )
            return self._handle_report(WorkerReport([], [], load_error=message.rstrip()), files, has_success)
        if job and job.state != "COMPLETED":
            return self._handle_interruption(files, _END_DESCRIPTIONS.get(job.state, f"ended as {job.state}"))
        if report:
            return self._handle_report(report, files, has_success)
        receipt = slurm.read_receipt(files.receipt)
        if not job and not receipt and not files.is_revoked():
            self._call_sbatch(files)  # A driver was killed before the call, or else the receipt prevents this one.
        elif not job and receipt and receipt.submission in (Submission.DEFERRED, Submission.REJECTED):
            self._forget_job(files)
        elif self._has_settled(files):
            if not files.read_elapsed_seconds() and not (receipt and receipt.submission is Submission.ACCEPTED):
                self._forget_job(files)
            else:
                return self._handle_interruption(files, "left the queue without a result")
        return None

    def _call_sbatch(self, files: JobFiles) -> Receipt:
        options = slurm.build_resource_options(self._table, is_cheap=self.request.is_cheap)
        slurm.submit_job(options, files.path.name, files.script, files.log, files.receipt)
        receipt = slurm.read_receipt(files.receipt) or Receipt(Submission.UNKNOWN, f"cannot write {files.receipt}")
        if receipt.submission in (Submission.DEFERRED, Submission.REJECTED):
            self._forget_job(files)
        return receipt

    def _has_settled(self, files: JobFiles) -> bool:
        """Return whether the job has shown no sign of running for `SETTLE_SECONDS`."""
        seconds = files.read_elapsed_seconds()
        if not self._unexplained_since or self._unexplained_since[1] != seconds:
            self._unexplained_since = time.monotonic(), seconds
        return time.monotonic() - self._unexplained_since[0] >= SETTLE_SECONDS

    def _handle_report(self, report: WorkerReport, files: JobFiles, has_success: bool) -> Outcome | None:
        """Handle a job that ended by itself without a successful result."""
        if report.load_error:
            if not self._is_own_job:  # The user may have corrected the cause before this driver started.
                self._forget_job(files)
                return None
            if not has_success:
                self._forget_job(files)
                raise InputError(report.load_error)
            return self._handle_interruption(files, "could not load the simulator", report.load_error)
        if report.killed:
            return self._handle_interruption(files, f"ended early: {report.killed[0].message}", report.killed[0].output)
        # A lost node aborts an MPI program long before Slurm notices, so a crash after progress gets another job.
        outcome, digest = report.finished[0], self._work.compute_checkpoint_digest(self.request.row)
        if digest in ("", self.record.retry.checkpoint_digest) or self.record.failure_count + 1 >= MAX_ATTEMPTS:
            return self._complete_outcome(outcome, files)
        return self._handle_interruption(files, f"failed: {outcome.message}", outcome.output, is_failure=True)

    def _handle_interruption(
        self, files: JobFiles, reason: str, output: str = "", *, is_failure: bool = False
    ) -> Outcome | None:
        record, retry, row = self.record, dataclasses.replace(self.record.retry), self.request.row
        seconds = self._measure_job_seconds(files)
        if not files.is_revoked():
            retry.record_interruption(self._work.compute_checkpoint_digest(row))
            message = ""
            if not retry.may_retry:
                message = f"no progress in {retry.stalled_count} jobs; the last {reason}"
            elif record.seconds + seconds >= (timeout := self._table["timeout"] or math.inf):
                message = f"still unfinished after {timeout:g} s, its time limit (simulator.timeout)"
            if message:
                outcome = Outcome(row, None, finished=time.time(), message=message)
                outcome.output = output or files.read_log_tail()
                return self._complete_outcome(outcome, files)
            logger.warning("row %d runs again: its job %s", row, reason)
        self.record = dataclasses.replace(
            record,
            job_name=None,
            job_count=record.job_count + 1,
            failure_count=record.failure_count + is_failure,
            seconds=record.seconds + seconds,
            retry=retry,
        ).save()
        self.job = self._unexplained_since = None
        files.revoke_input()
        return None

    def _forget_job(self, files: JobFiles) -> None:
        """Drop a job that did not run."""
        self.record = dataclasses.replace(self.record, job_name=None).save()
        self.job = self._unexplained_since = None
        self._work.remove_paths([files.path])

    def _measure_job_seconds(self, files: JobFiles) -> float:
        return max(files.read_elapsed_seconds(), self.job.seconds if self.job else 0)

    def _complete_outcome(self, outcome: Outcome, files: JobFiles) -> Outcome:
        """Return `outcome` as that of all the row's jobs, so that its duration is their total run time."""
        record = self.record
        return dataclasses.replace(
            outcome,
            attempts=min(record.job_count + 1, _MAX_STORED_ATTEMPTS),
            started=outcome.finished - record.seconds - self._measure_job_seconds(files),
            worker=f"job {self.job.id}" if self.job else outcome.worker,
            dependencies=None if record.has_other_files else outcome.dependencies,
        )
