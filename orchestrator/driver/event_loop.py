"""Submit rows to an executor, commit their outcomes, and start each round when its training rows have finished."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from lensloop.learners.records import Record
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.simulation_requests import build_requests
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.driver.redraw_task import RedrawTask
from lensloop.orchestrator.driver.stragglers import DueRound, find_due_round
from lensloop.orchestrator.driver.validation import ResultValidator, duplicate_first_point
from lensloop.orchestrator.errors import RunError, SignalInterrupt
from lensloop.orchestrator.execution.learner import GpuCheckRequest, Learner, LearnerProcess
from lensloop.orchestrator.execution.protocol import Executor, ExecutorActivity, ExecutorBackend
from lensloop.storage.layout import Status
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")

COMMIT_INTERVAL_SECONDS = 0.2
"""Results are batched over this interval, because a commit costs the same for one row as for hundreds."""
POLL_INTERVAL_SECONDS = 0.25
JOB_ID_VARIABLE = "LENSLOOP_JOB"
"""The environment variable that holds the id of the job that runs the driver."""


class Driver:
    """Runs a campaign to completion. The main thread commits, and a second thread waits for the learner.

    Args:
        campaign: The run.
        backend: Starts the executor, if any simulation or a remote learner is needed.
        progress: The progress display.
    """

    def __init__(self, campaign: Campaign, backend: ExecutorBackend, progress: ProgressDisplay) -> None:
        self._campaign, self._backend, self._progress = campaign, backend, progress
        self._learner_settings = settings = campaign.inputs.config.learner
        # The CNN uses a GPU wherever there is one.
        self._local_learner = LearnerProcess(settings.cpus, settings.gpus or campaign.inputs.config.uses_network)
        self._fit_learner: Learner = self._local_learner
        self._learner_thread = ThreadPoolExecutor(1)
        self._running_fit: tuple[DueRound, Future[Record]] | None = None
        self._round_error: BaseException | None = None
        self._executor: Executor | None = None
        self._wake_event = threading.Event()
        self._redraws = RedrawTask(campaign, self._learner_thread, self._wake_event.set)
        self._signal_number = 0
        self._is_closing = False
        self._last_commit_time = 0.0

    def run_campaign(self) -> None:
        """Block until the final fit is committed. On an error or a signal, first commit the outcomes received."""
        campaign = self._campaign
        campaign.has_driver_started = True
        campaign.set_retry_condition(self._should_retry_storage)
        with self._catch_signals():
            try:
                self._validator = ResultValidator(campaign)
                campaign.reserve_rows()
                self._start_executor()
                while not campaign.manifest.finished:
                    self._wake_event.clear()
                    self._run_iteration()
                    if not campaign.manifest.finished:
                        self._wake_event.wait(POLL_INTERVAL_SECONDS)
            finally:
                self._is_closing = True
                self._redraws.cancel()
                self._local_learner.terminate_process()
                if self._executor:
                    self._executor.close(timeout=1.0 if self._signal_number else 20.0)
                self._learner_thread.shutdown(wait=not self._signal_number, cancel_futures=True)
                if not self._signal_number:
                    self._local_learner.close()

    def _should_retry_storage(self) -> bool:
        """Return whether to wait out a storage outage. Meanwhile simulations run on, and the executor holds results."""
        is_stop_requested = self._executor and isinstance(self._executor.error, KeyboardInterrupt)
        return not (self._signal_number or self._is_closing or is_stop_requested)

    def _start_executor(self) -> None:
        campaign, settings = self._campaign, self._learner_settings
        if campaign.pending_rows.size or campaign.unproposed_row_count or (self._backend.is_remote and settings.gpus):
            spec = campaign.inputs.simulator_spec.with_snapshot(is_local=not self._backend.is_remote)
            self._executor = self._backend.start_executor(spec, campaign.success_durations, self._wake_event.set)
            if settings.gpus:
                self._fit_learner = self._executor.create_learner(settings.cpus, settings.gpus) or self._local_learner
        if settings.gpus and not campaign.manifest.finished:
            self._wait_for_gpu_check()
        self._submit_rows(campaign.pending_rows)

    def _wait_for_gpu_check(self) -> None:
        """Raise unless the learner has a working GPU. On a cluster, wait for a node that offers one."""
        request = GpuCheckRequest(self._learner_settings.gpus)
        future = self._learner_thread.submit(self._fit_learner.run_request, request)
        while not wait([future], POLL_INTERVAL_SECONDS).done:
            self._raise_pending_error()
        future.result()

    def _raise_pending_error(self) -> None:
        if self._signal_number:
            raise SignalInterrupt(self._signal_number, self._campaign.store.location)
        if error := self._campaign.lease_error or (self._executor and self._executor.error):
            raise error

    def _run_iteration(self) -> None:
        campaign, executor = self._campaign, self._executor
        try:
            self._raise_pending_error()
            if worker_count := executor.planned_worker_count if executor else 1:
                campaign.ensure_schedule(worker_count)
            self._collect_outcomes()
            if worker_count:  # Until it is known, the schedule may still be replaced.
                self._advance_rounds()
        except BaseException:
            if executor:
                executor.stop_dispatch()
                self._commit_outcomes(executor, executor.collect_outcomes())
            raise
        if executor and not (campaign.unproposed_row_count or self._learner_settings.gpus) and campaign.status.all():
            executor.release_workers()  # Only the final fit remains.
        self._publish_activity()

    def _collect_outcomes(self) -> None:
        executor, validator = self._executor, self._validator
        if executor:
            time.sleep(max(0, self._last_commit_time + COMMIT_INTERVAL_SECONDS - time.monotonic()))
            if outcomes := executor.collect_outcomes():
                self._last_commit_time = time.monotonic()
                self._commit_outcomes(executor, outcomes)
                validator.check_outcomes(outcomes)
            worker_count = max(executor.planned_worker_count or 1, executor.activity.ready_worker_count)
            start_limit = validator.get_start_limit(worker_count)
            executor.set_start_limit(start_limit)
            if validator.received_count >= max(start_limit, executor.started_count):
                raise validator.make_length_error()
        if validator.has_held_outcomes and not self._campaign.pending_rows.size:
            raise validator.make_length_error()

    def _commit_outcomes(self, executor: Executor, outcomes: list[Outcome]) -> None:
        self._validator.commit_outcomes(outcomes)
        executor.acknowledge_rows([outcome.row for outcome in outcomes])

    def _advance_rounds(self) -> None:
        """Commit a finished fit, and start the next. After a failed fit, raise once no proposed row is unfinished."""
        campaign = self._campaign
        if self._running_fit and self._running_fit[1].done():
            (due_round, future), self._running_fit = self._running_fit, None
            if error := future.exception():
                self._defer_round_error(error)
            else:
                self._commit_round(due_round, future.result())
        if not (self._round_error or self._running_fit or campaign.manifest.finished):
            self._start_next_round()
        if self._round_error and not campaign.pending_rows.size:
            raise self._round_error

    def _defer_round_error(self, error: BaseException) -> None:
        self._round_error = error
        if self._executor and (pending_count := self._campaign.pending_rows.size):
            self._executor.submit_requests([], 0)  # No later round needs the idle workers.
            message = "%s; the run will stop when its %d pending simulations have finished"
            logger.warning(message, str(error).partition("\n")[0], pending_count)

    def _commit_round(self, due_round: DueRound, record: Record) -> None:
        campaign, step, first_row = self._campaign, due_round.step, self._campaign.manifest.rows
        may_repeat = not first_row and step.batch_size > 1 and campaign.inputs.candidates is None
        campaign.add_round(step, duplicate_first_point(record) if may_repeat else record, due_round.skipped_rows)
        self._submit_rows(np.arange(first_row, campaign.manifest.rows))
        self._progress.print_round(campaign)

    def _start_next_round(self) -> None:
        """Start the next round if it is due."""
        campaign = self._campaign
        try:
            if not self._redraws.poll_completion(self._validator):
                return
        except RunError as error:
            self._defer_round_error(error)
            return
        if due_round := find_due_round(campaign, self._executor.activity if self._executor else ExecutorActivity()):
            step, skipped_rows = due_round
            future = self._learner_thread.submit(campaign.fit_round, step, self._fit_learner, skipped_rows)
            future.add_done_callback(lambda _: self._wake_event.set())
            self._running_fit = (due_round, future)

    def _submit_rows(self, rows: np.ndarray) -> None:
        if self._executor:
            requests = build_requests(self._campaign, rows[self._campaign.status[rows] == Status.PENDING])
            self._executor.submit_requests(requests, self._campaign.unproposed_row_count)

    def _publish_activity(self) -> None:
        campaign = self._campaign
        activity = self._executor.activity if self._executor else ExecutorActivity()
        fitting_round = len(campaign.manifest.rounds) if self._running_fit else None
        campaign.publish_activity(
            {
                "workers": activity.ready_worker_count,
                "running": activity.running_simulations,
                "jobs": activity.jobs,
                "learning": fitting_round,
                "job": os.environ.get(JOB_ID_VARIABLE),
            }
        )
        self._progress.update_bar(campaign, activity.ready_worker_count, fitting_round)

    @contextlib.contextmanager
    def _catch_signals(self) -> Iterator[None]:
        def record_signal(number: int, _: object) -> None:
            self._signal_number = number

        # Only the main thread can set handlers. SIGHUP stays ignored under nohup.
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handlers = {
            number: signal.signal(number, record_signal)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if is_main_thread
            and signal.getsignal(number) is not None
            and (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
