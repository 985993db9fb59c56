"""An `Executor` that submits one Slurm job for each simulation, from one dispatch thread."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from lensloop.orchestrator.errors import StopRequested
from lensloop.orchestrator.execution.batch_backend import slurm
from lensloop.orchestrator.execution.batch_backend.files import RowRecord, get_name_prefix, parse_job_row, write_spec
from lensloop.orchestrator.execution.batch_backend.row_tracker import RowTracker
from lensloop.orchestrator.execution.batch_backend.slurm import Job, SchedulerError, Submission
from lensloop.orchestrator.execution.processes.worker import SimulationRequest
from lensloop.orchestrator.execution.protocol import ExecutorActivity, JobActivity, RunningSimulation
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")

STOP_CHECK_INTERVAL_SECONDS = 1.0


def cancel_run_jobs(work: WorkDirectory) -> None:
    """Cancel the jobs of the run that owns `work`. Checkpoints and results are kept."""
    for row in work.list_rows():
        if files := RowRecord.read(work, row).job_files:
            files.revoke_input()
    slurm.cancel_jobs([job.id for job in slurm.list_jobs(get_name_prefix(work)).values() if not job.has_ended])


class SlurmExecutor:
    """Runs simulations as jobs, and adopts those of earlier drivers. `Executor` documents the public members.

    Args:
        spec: The simulator and its resources.
        work: The run's work directory.
        max_jobs: Maximum number of the run's jobs in the queue, running ones included.
        has_success: Whether any of the run's simulations has succeeded.
        notify: Wakes the driver.
    """

    def __init__(
        self, spec: SimulatorSpec, work: WorkDirectory, max_jobs: int, has_success: bool, notify: Callable[[], None]
    ) -> None:
        self._spec, self._work, self._has_success, self._notify = spec, work, has_success, notify
        self._spec_path: Path | None = None
        self._new_requests: deque[SimulationRequest] = deque()
        self._outcomes: deque[Outcome] = deque()
        self._trackers: dict[int, RowTracker] = {}
        """The rows that have no outcome."""
        self._started_rows: set[int] = set()
        self._delivered_names: set[str] = set()
        self._other_jobs: dict[str, Job] = {}
        """The run's jobs that are still in the queue, and that no row is waiting for."""
        self._wake_event = threading.Event()
        self._start_limit = self._next_poll_time = self._last_list_time = 0.0
        self._has_requests = self._is_closing = self._may_submit = self._has_accepted_job = False
        self._last_warning = ""

        self.planned_worker_count = self._max_jobs = max_jobs
        self.activity = ExecutorActivity(jobs=JobActivity(0, 0.0))
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_dispatch_thread, daemon=True)
        self._thread.start()

    @property
    def started_count(self) -> int:
        return len(self._started_rows)

    def submit_requests(self, requests: Sequence[SimulationRequest], future_row_count: int) -> None:
        self._new_requests.extend(requests)
        self._has_requests = True
        self._wake_event.set()

    def set_start_limit(self, limit: float) -> None:
        if limit != self._start_limit:
            self._start_limit = limit
            self._wake_event.set()

    def collect_outcomes(self) -> list[Outcome]:
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def acknowledge_rows(self, rows: Sequence[int]) -> None:
        self._work.remove_rows(rows)

    def create_learner(self, cpus: int, gpus: float) -> None:
        return None

    def stop_dispatch(self) -> None:
        self._start_limit = 0

    def release_workers(self) -> None:
        self._is_closing = True
        self._wake_event.set()

    def close(self, timeout: float) -> None:
        self.release_workers()
        self._thread.join(timeout)
        if (job_count := len(self._list_submitted_rows())) and not isinstance(self.error, StopRequested):
            logger.warning(
                "%d Slurm jobs named %s* continue without the driver", job_count, get_name_prefix(self._work)
            )

    def _run_dispatch_thread(self) -> None:
        poll_seconds = self._spec.table["slurm"]["poll_seconds"]
        try:
            while not self._is_closing:
                self._wake_event.clear()
                try:
                    # The first list must follow the first requests, or else every adopted job would seem unneeded.
                    if self._has_requests:
                        self._dispatch_once(poll_seconds)
                except (OSError, SchedulerError) as error:
                    self._may_submit = False
                    self._log_warning(f"{error}; trying again every {poll_seconds:g} s")
                self._update_activity()
                self._wake_event.wait(min(STOP_CHECK_INTERVAL_SECONDS, poll_seconds))
        except (Exception, StopRequested) as error:
            self.error = error
            self._notify()

    def _dispatch_once(self, poll_seconds: float) -> None:
        while self._new_requests:
            request = self._new_requests[0]
            self._trackers[request.row] = tracker = RowTracker(self._work, self._spec, request)
            if tracker.record.job_name:
                self._started_rows.add(request.row)
            self._new_requests.popleft()
        if self._work.stop_file.exists():
            # `lensloop stop` has done this too, but a submission may have been under way.
            with contextlib.suppress(OSError, SchedulerError):
                cancel_run_jobs(self._work)
            raise StopRequested
        if time.monotonic() >= self._next_poll_time:
            self._next_poll_time = time.monotonic() + poll_seconds
            self._poll_jobs()
        self._submit_jobs()

    def _poll_jobs(self) -> None:
        """List the run's jobs with one command, and deliver the outcomes of the rows that have ended."""
        jobs, self._last_list_time = slurm.list_jobs(get_name_prefix(self._work)), time.time()
        for row in self._list_submitted_rows():
            tracker = self._trackers[row]
            name = str(tracker.record.job_name)
            if outcome := tracker.examine_job(jobs.get(name), has_success=self._has_success):
                self._has_success |= outcome.summary is not None
                self._delivered_names.add(name)
                del self._trackers[row]
                self._outcomes.append(outcome)
                self._notify()
        tracked_names = {tracker.record.job_name for tracker in self._trackers.values()}
        previous_names = self._delivered_names | self._other_jobs.keys()
        other_jobs = {name: job for name, job in jobs.items() if not job.has_ended and name not in tracked_names}
        # These run another simulator, or a row whose result has been imported meanwhile.
        slurm.cancel_jobs([job.id for name, job in other_jobs.items() if name not in previous_names])
        self._other_jobs, self._may_submit = other_jobs, True

    def _submit_jobs(self) -> None:
        free_count = self._max_jobs - len(self._list_submitted_rows()) - len(self._other_jobs)
        # A job that is still ending may yet write to its row's checkpoint.
        blocked_rows = set(map(parse_job_row, self._other_jobs))
        for row in sorted(self._trackers):
            if free_count <= 0 or not self._may_submit or self._is_closing or self._work.stop_file.exists():
                return
            tracker, start_count = self._trackers[row], self.started_count - (row in self._started_rows)
            if tracker.record.job_name or row in blocked_rows or start_count >= self._start_limit:
                continue
            self._spec_path = self._spec_path or write_spec(self._work, self._spec)
            self._started_rows.add(row)
            receipt = tracker.submit_job(self._spec_path)
            if receipt.submission is Submission.REJECTED and not self._has_accepted_job:
                raise slurm.make_rejection_error(receipt.message)
            if receipt.submission is not Submission.ACCEPTED:
                raise SchedulerError(f"Slurm did not accept a job: {' '.join(receipt.message.split())}")
            self._has_accepted_job, free_count = True, free_count - 1

    def _list_submitted_rows(self) -> list[int]:
        return [row for row, tracker in self._trackers.copy().items() if tracker.record.job_name]

    def _update_activity(self) -> None:
        running = []
        for row, tracker in self._trackers.items():
            if tracker.job and tracker.job.is_running:
                start_time = self._last_list_time - tracker.record.seconds - tracker.job.seconds
                running.append(RunningSimulation(row, f"job {tracker.job.id}", start_time))
        node_hours = sum(tracker.node_seconds for tracker in self._trackers.values()) / 3600
        queued_count = len(self._list_submitted_rows()) - len(running)
        elapsed_seconds = {entry.row: self._last_list_time - entry.start_time for entry in running}
        self.activity = ExecutorActivity(
            len(running), tuple(running), JobActivity(queued_count, node_hours), elapsed_seconds
        )

    def _log_warning(self, message: str) -> None:
        if message != self._last_warning:
            logger.warning("%s", message)
        self._last_warning = message
