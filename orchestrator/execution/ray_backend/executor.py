"""An `Executor` whose workers are Ray actors, managed by one dispatch thread.

Ray's retries are disabled, because they would rerun a bad point repeatedly. Each actor has one remote call in flight.
That call returns periodically during a long simulation, and so serves as a heartbeat in both directions.
"""

import contextlib
import dataclasses
import heapq
import logging
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from lensloop import __version__
from lensloop.orchestrator.errors import InputError, RunError
from lensloop.orchestrator.execution.limits import RetryState, TimeoutPolicy, count_local_workers
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker, WorkerReport
from lensloop.orchestrator.execution.protocol import ExecutorActivity, RunningSimulation
from lensloop.orchestrator.execution.ray_backend.capacity import count_slots, count_slots_beside_learner
from lensloop.orchestrator.execution.ray_backend.connection import Connection, needs_local_cluster
from lensloop.orchestrator.execution.ray_backend.learner import RemoteLearner
from lensloop.orchestrator.execution.ray_backend.node import NodeOptions
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")

BATCH_SECONDS = 0.2
"""Simulations faster than this are sent in batches, because a remote call costs about a millisecond."""
MAX_BATCH_SIZE = 512
MAX_BACKLOG_SECONDS = 2.0
"""Dispatch pauses while an outcome has waited longer than this to be collected."""
REFRESH_INTERVAL_SECONDS = 1.0
POLLS_PER_CUT_OFF = 5
MAX_FAILED_STARTS = 20
LEARNER_START_SECONDS = 10.0
"""A learner that has not started after this long may need GPUs on one node that idle actors have split."""


@dataclass(eq=False)
class _Actor:
    handle: Any
    name: str = ""
    """Empty until the actor has started."""
    requests: dict[int, SimulationRequest] = field(default_factory=dict)
    """In flight, by row."""
    dispatch_time: float = 0.0
    reply_deadline: float = math.inf
    batch_size: int = 1
    is_quarantined: bool = False
    is_loaded: bool = False


class RayExecutor:
    """Runs simulations in Ray actors, which end with the driver. `Executor` documents the public members.

    Args:
        spec: The simulator and its resources.
        max_workers: Maximum number of actors; None follows the size of the machine or the cluster.
        address: HOST:PORT of the head, "auto", or None; see `Connection`.
        durations: Seconds that the run's earlier successes took.
        notify: Wakes the driver.
    """

    def __init__(
        self,
        spec: SimulatorSpec,
        max_workers: int | None,
        address: str | None,
        durations: Sequence[float],
        notify: Callable[[], None],
    ) -> None:
        self._spec, self._notify = spec, notify
        self._settings = settings = spec.table
        memory_bytes = int((settings["memory_gb"] or 0) * 1e9)
        self._resources = {"CPU": settings["cpus"], "GPU": settings["gpus"], "memory": memory_bytes}
        self._max_workers = max_workers or (count_local_workers(spec) if needs_local_cluster(address) else None)
        cpus = math.ceil((self._max_workers or 1) * settings["cpus"])
        self._connection = Connection(address, NodeOptions(cpus=cpus, is_private=True))
        self._ray_future: Future[Any] = Future()
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outcomes: deque[tuple[float, Outcome]] = deque()
        self._request_heap: list[SimulationRequest] = []
        self._actors: set[_Actor] = set()
        self._idle_actors: list[_Actor] = []
        self._loss_counts: Counter[int] = Counter()
        self._retry_states: dict[int, RetryState] = {}
        self._work = WorkDirectory(spec.work_directory) if spec.work_directory else None
        self._future_row_count = self._success_count = self._failed_start_count = self._slot_count = 0
        self._timeout_policy = TimeoutPolicy(settings, durations)
        self._overdue_rows: set[int] = set()
        self._learner_gpus, self._slots_beside_learner, self._learner_deadline = 0.0, math.inf, math.inf
        self._start_limit = 0.0
        self._is_closing = self._has_warned = False

        self.planned_worker_count = self._max_workers
        self.activity = ExecutorActivity()
        self.started_count = 0
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_dispatch_thread, daemon=True)
        self._thread.start()

    def submit_requests(self, requests: Sequence[SimulationRequest], future_row_count: int) -> None:
        def enqueue_requests() -> None:
            self._request_heap += requests
            heapq.heapify(self._request_heap)
            self._future_row_count = future_row_count
            self._resize_pool()

        self._callbacks.put(enqueue_requests)

    def set_start_limit(self, limit: float) -> None:
        if limit != self._start_limit:
            self._start_limit = limit
            self._wake_dispatch_thread()

    def collect_outcomes(self) -> list[Outcome]:
        outcomes = [self._outcomes.popleft()[1] for _ in range(len(self._outcomes))]
        if outcomes:
            self._wake_dispatch_thread()  # It may be waiting for the backlog to clear.
        return outcomes

    def acknowledge_rows(self, rows: Sequence[int]) -> None:
        if self._work:
            self._work.remove_rows(rows)

    def create_learner(self, cpus: int, gpus: float) -> RemoteLearner | None:
        def request_gpus(amount: float) -> None:
            self._callbacks.put(lambda: self._set_learner_demand(amount))

        if self._connection.is_local:
            return None
        return RemoteLearner(self._ray_future, cpus, gpus, request_gpus if self._resources["GPU"] else None)

    def stop_dispatch(self) -> None:
        self._start_limit = 0
        drained = threading.Event()
        self._callbacks.put(drained.set)
        if self._ray_future.done() and self._thread.is_alive():
            drained.wait(0.5)

    def release_workers(self) -> None:
        self._is_closing = True
        self._wake_dispatch_thread()

    def close(self, timeout: float) -> None:
        self.release_workers()
        # A thread that is still connecting will not finish within a second.
        if self._ray_future.done() or timeout > 1:
            self._thread.join(timeout)
        self._connection.terminate_local_cluster()

    def _wake_dispatch_thread(self) -> None:
        self._callbacks.put(lambda: None)

    def _run_dispatch_thread(self) -> None:
        try:
            with self._connection.open() as ray:
                self._ray = ray
                self._actor_class = ray.remote(
                    num_cpus=self._resources["CPU"],
                    num_gpus=self._resources["GPU"],
                    memory=self._resources["memory"] or None,
                    max_restarts=0,
                )(Worker)
                self._spec_reference = ray.put(self._spec)
                self._refresh_pool()
                self.planned_worker_count = self.planned_worker_count or max(self._slot_count, 1)
                self._ray_future.set_result(ray)
                self._notify()
                try:
                    self._process_callbacks()
                except Exception as error:
                    self._record_error(error)
                finally:
                    for actor in list(self._actors):
                        self._kill_actor(actor)
                    self.activity = ExecutorActivity()
        except Exception as error:
            self._record_error(error)

    def _record_error(self, error: Exception) -> None:
        self.error = self.error or error
        if not self._ray_future.done():
            self._ray_future.set_exception(error)
        self._notify()

    def _process_callbacks(self) -> None:
        refresh_time = time.monotonic()
        while not self._is_closing:
            with contextlib.suppress(queue.Empty):
                self._callbacks.get(timeout=REFRESH_INTERVAL_SECONDS / 2)()
            if time.monotonic() - refresh_time > REFRESH_INTERVAL_SECONDS:
                self._refresh_pool()
                refresh_time = time.monotonic()
            elif self._slots_beside_learner < math.inf:
                self._resize_pool()  # An actor that has just become idle must not take another row first.
            self._dispatch_requests()

    def _refresh_pool(self) -> None:
        """Follow the cluster's size, replace unresponsive actors, and update `activity`."""
        if not self._slot_count or not self._max_workers or self._learner_gpus:
            self._update_slot_count()
        now = time.monotonic()
        for actor in [actor for actor in self._actors if actor.reply_deadline < now]:
            self._handle_lost_actor(actor, "it stopped responding")
        self._resize_pool()
        busy_actors = {min(actor.requests): actor for actor in self._actors if actor.requests}
        self.activity = ExecutorActivity(
            sum(bool(actor.name) and not actor.is_quarantined for actor in self._actors),
            tuple(RunningSimulation(row, actor.name, actor.dispatch_time) for row, actor in busy_actors.items()),
            elapsed_seconds={
                row: time.time() - actor.dispatch_time for row, actor in busy_actors.items() if actor.is_loaded
            },
        )
        self._warn_overdue_rows()

    def _warn_overdue_rows(self) -> None:
        overdue_seconds, timeout = self._timeout_policy.overdue_seconds, self._timeout_policy.timeout_seconds
        for row, seconds in self.activity.elapsed_seconds.items():
            if seconds > overdue_seconds and row not in self._overdue_rows:
                self._overdue_rows.add(row)
                message = "row %d has run for %.0f s, far longer than any other, and fails at %.0f s"
                logger.warning(f"{message}; simulator.timeout sets another limit", row, seconds, timeout)

    def _set_learner_demand(self, gpus: float) -> None:
        """Shrink the pool until a waiting learner has `gpus` GPUs; 0 means that it waits no longer."""
        self._learner_gpus = gpus
        self._learner_deadline = time.monotonic() + LEARNER_START_SECONDS
        self._update_slot_count()
        self._resize_pool()

    def _update_slot_count(self) -> None:
        """Count the actors that fit on the live nodes."""
        nodes, learner_gpus = [node["Resources"] for node in self._ray.nodes() if node["Alive"]], self._learner_gpus
        self._slot_count = count_slots(nodes, self._resources)
        self._slots_beside_learner = (
            count_slots_beside_learner(nodes, self._resources, learner_gpus) if learner_gpus else math.inf
        )
        if not self._slot_count and not self._has_warned:
            values = ", ".join(
                f"{key} = {self._settings[key]:g}" for key in ("cpus", "gpus", "memory_gb") if self._settings[key]
            )
            if self._connection.is_local:
                raise InputError(f"this machine lacks the resources of [simulator] ({values}); lower them")
            logger.warning("no node has the resources of [simulator] (%s); waiting for one to join", values)
            self._has_warned = True

    def _resize_pool(self) -> None:
        occupied_count = sum(bool(actor.requests) or actor.is_quarantined for actor in self._actors)
        demand = len(self._request_heap) + self._future_row_count + occupied_count
        # One actor more than fits is the unmet demand that makes an autoscaler add a node.
        target_count = min(self._max_workers or self._slot_count + 1, demand)
        if self._slots_beside_learner < math.inf:
            is_stalled = not self._request_heap and time.monotonic() > self._learner_deadline
            target_count = 0 if is_stalled else min(target_count, int(self._slots_beside_learner))
        for _ in range(target_count - len(self._actors)):
            actor = _Actor(self._actor_class.remote(self._spec_reference))
            self._actors.add(actor)
            self._register_callback(actor, actor.handle.get_worker_info.remote(), self._handle_worker_info)
        spare_actors = [actor for actor in self._actors if not actor.name] + self._idle_actors
        for actor in spare_actors[: max(len(self._actors) - target_count, 0)]:
            self._kill_actor(actor)

    def _dispatch_requests(self) -> None:
        if self._get_backlog_seconds() > MAX_BACKLOG_SECONDS:
            return
        heap, loss_counts = self._request_heap, self._loss_counts
        while self._idle_actors and heap and self.started_count < self._start_limit:
            actor = self._idle_actors.pop()
            batch_size = min(actor.batch_size, math.ceil(len(heap) / len(self._actors)))
            # A row that has lost a worker is sent alone, so that a second loss affects no other row.
            batch = [heapq.heappop(heap)]
            while len(batch) < batch_size and not loss_counts[batch[0].row] and not loss_counts[heap[0].row]:
                batch.append(heapq.heappop(heap))
            self.started_count += len(batch)
            actor.requests, actor.dispatch_time = {request.row: request for request in batch}, time.time()
            self._call_actor(actor, batch)

    def _get_backlog_seconds(self) -> float:
        try:
            return time.monotonic() - self._outcomes[0][0]
        except IndexError:  # A check for emptiness would race with `collect_outcomes`.
            return 0.0

    def _call_actor(self, actor: _Actor, batch: list[SimulationRequest]) -> None:
        """Send new requests, or poll the running simulation if `batch` is empty."""
        cut_off, timeout = self._settings["cut_off"], self._timeout_policy.timeout_seconds
        poll_seconds = BATCH_SECONDS if len(batch) > 1 else cut_off / POLLS_PER_CUT_OFF
        actor.reply_deadline = time.monotonic() + poll_seconds + cut_off
        reference = actor.handle.run_with_watchdog.remote(batch, timeout, poll_seconds)
        self._register_callback(actor, reference, self._handle_report)

    def _register_callback(self, actor: _Actor, reference: Any, callback: Callable[[_Actor, Any], None]) -> None:
        """Run `callback` on the dispatch thread with the result of a remote call."""

        def handle_reply(future: Future[Any]) -> None:
            if actor not in self._actors:
                return
            actor.reply_deadline = math.inf
            if error := future.exception():
                self._handle_actor_error(actor, error)
            else:
                callback(actor, future.result())

        reference.future().add_done_callback(lambda future: self._callbacks.put(lambda: handle_reply(future)))

    def _handle_worker_info(self, actor: _Actor, worker_info: tuple[str, str]) -> None:
        actor.name, version = worker_info
        if version != __version__:
            raise InputError(
                f"{actor.name} has lensloop {version}, not {__version__}; install one version on every node"
            )
        self._failed_start_count = 0
        self._idle_actors.append(actor)

    def _handle_report(self, actor: _Actor, report: WorkerReport) -> None:
        if not actor.is_loaded and report.is_loaded:
            actor.dispatch_time = time.time()
        actor.is_loaded = report.is_loaded
        for outcome in report.killed:
            self._retry_request(actor.requests.pop(outcome.row), outcome)
        for outcome in report.finished:
            is_cheap = actor.requests.pop(outcome.row).is_cheap
            self._success_count += not is_cheap and outcome.summary is not None
            self._timeout_policy.record_outcome(outcome, is_cheap=is_cheap)
            self._deliver_outcome(outcome, self._loss_counts.pop(outcome.row, 0) + 1)
        durations = [outcome.finished - outcome.started for outcome in report.finished if outcome.summary is not None]
        if durations:
            target_size = BATCH_SECONDS / 2 * len(durations) / max(sum(durations), 1e-6)
            actor.batch_size = int(max(1, min(target_size, 2 * actor.batch_size, MAX_BATCH_SIZE)))
        for row in actor.requests.keys() - {report.running}:
            self._requeue_request(actor.requests.pop(row))
        if report.load_error:
            self._quarantine_actor(actor, report.load_error)
        elif actor.requests:
            self._call_actor(actor, [])
        else:
            self._idle_actors.append(actor)

    def _quarantine_actor(self, actor: _Actor, reason: str) -> None:
        """Stop using a node that cannot load the simulator. Its actor stays, so that Ray schedules no other there."""
        actor.is_quarantined = True
        if not self._success_count or all(other.is_quarantined for other in self._actors if other.name):
            raise InputError(reason)
        logger.warning("%s", reason)

    def _handle_actor_error(self, actor: _Actor, error: BaseException) -> None:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        if not actor.name:
            if import_errors := [line for line in lines if line.startswith(("ModuleNotFoundError", "ImportError"))]:
                raise InputError(
                    f"a node cannot load lensloop ({import_errors[-1]}); install {__version__} on every node"
                )
            self._failed_start_count += 1
            if self._failed_start_count > MAX_FAILED_STARTS + len(self._actors):
                raise RunError(f"Ray cannot start workers: {error}")
        is_out_of_memory = isinstance(error, self._ray.exceptions.OutOfMemoryError)
        self._handle_lost_actor(actor, "its node ran out of memory" if is_out_of_memory else lines[0])

    def _handle_lost_actor(self, actor: _Actor, reason: str) -> None:
        self._kill_actor(actor)
        for request in actor.requests.values():
            message = f"its worker was lost: {reason}"
            outcome = Outcome(request.row, None, 1, actor.dispatch_time, time.time(), actor.name, message)
            self._retry_request(request, outcome)

    def _retry_request(self, request: SimulationRequest, outcome: Outcome) -> None:
        self._loss_counts[request.row] += 1
        state = self._retry_states.setdefault(request.row, RetryState())
        state.record_interruption(self._work.compute_checkpoint_digest(request.row) if self._work else "")
        if state.may_retry:
            self._requeue_request(request)
        else:
            message = f"lost on each of {state.stalled_count} tries; at the last, {outcome.message}"
            self._deliver_outcome(dataclasses.replace(outcome, message=message), self._loss_counts.pop(request.row))

    def _requeue_request(self, request: SimulationRequest) -> None:
        heapq.heappush(self._request_heap, request)
        self.started_count -= 1

    def _deliver_outcome(self, outcome: Outcome, attempt_count: int) -> None:
        outcome.attempts = attempt_count
        self._outcomes.append((time.monotonic(), outcome))
        if len(self._outcomes) == 1:
            self._notify()

    def _kill_actor(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        if actor in self._idle_actors:
            self._idle_actors.remove(actor)
        self._ray.kill(actor.handle)
