"""One worker: it runs simulations in a subprocess, so that their crashes can be distinguished from its own loss."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lensloop import __version__
from lensloop.orchestrator.execution.processes.subprocess_proxy import SubprocessProxy, make_simulator_environment
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.runner import Maps, SimulationResult, SimulationRunner, SimulatorSpec
from lensloop.simulators.user.results import ExitError, ResultError, UnfinishedError
from lensloop.storage.outcome import Outcome

MIN_LOAD_TIMEOUT = 1800.0
"""Seconds for loading a simulator, unless its timeout is longer."""
MAX_MESSAGE_LENGTH = 500


class SimulationRequest(NamedTuple):
    """One row to simulate."""

    row: int
    params: dict[str, float]
    seed: int
    is_cheap: bool = False
    fast_values: np.ndarray | None = None
    """(draw, name), as `SimulationRunner.run` takes them."""
    is_matched: bool = False
    """Whether other points have its seed."""
    kept_maps: Maps | None = None
    """The stored result of its slow stage, if only the fast stage is to run. No executor receives such a request."""
    first_draw: int = 0
    """The index of the first draw on `kept_maps`."""


@dataclass
class WorkerReport:
    """A worker's reply. Requests that it does not mention were not started."""

    finished: list[Outcome]
    killed: list[Outcome]
    """Killed from outside, or stopped after a checkpoint, so the parameter values may not be the cause."""
    running: int | None = None
    """The row that is still running."""
    load_error: str = ""
    """Why the simulator does not load on this node."""
    is_loaded: bool = False
    """Whether the worker has a subprocess that has finished loading the simulator."""


def _start_subprocess(spec: SimulatorSpec, grace: float = 1.0) -> SubprocessProxy:
    """Start a subprocess that loads `spec`. Its first reply means that loading has finished."""
    try:
        environment = make_simulator_environment(spec.table["cpus"], spec.table["gpus"])
        process = SubprocessProxy(environment, os.path.expandvars(spec.table["scratch"] or "") or None, grace)
    except OSError as error:
        raise SimulatorError(
            f"cannot create a scratch directory: {error}; set simulator.scratch to one that exists"
        ) from None
    process.send(SimulationRunner, spec, process.scratch)
    return process


@contextlib.contextmanager
def open_simulator_process(spec: SimulatorSpec, description: str) -> Iterator[SubprocessProxy]:
    """Yield a subprocess that has loaded `spec`. A failure raises `SimulatorError`, prefixed by `description`."""
    process = _start_subprocess(spec)
    try:
        process.receive()
        yield process
    except (ResultError, ChildProcessError, SimulatorError) as error:
        raise SimulatorError(f"{description} failed: {error}\n{process.read_output()}".rstrip()) from None
    finally:
        process.close()


class Worker:
    """Runs a simulator, one request at a time. It does not import Ray, which wraps it in an actor.

    Args:
        spec: The simulator and its resources.
        grace: Seconds between SIGTERM and SIGKILL when a simulation is terminated.
    """

    def __init__(self, spec: SimulatorSpec, grace: float = 1.0) -> None:
        self._spec, self._grace = spec, grace
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._process: SubprocessProxy | None = None
        self._is_loading = False
        self._request: SimulationRequest | None = None
        self._start_time = self._monotonic_start = 0.0
        self._watchdog: threading.Timer | None = None

    def get_worker_info(self) -> tuple[str, str]:
        """Return the worker's name, and the version of lensloop on its node."""
        return self._name, __version__

    def run_simulations(
        self, requests: Sequence[SimulationRequest], timeout: float, poll_seconds: float, *, reports_load: bool = False
    ) -> WorkerReport:
        """Continue the running simulation, and then start new ones.

        Args:
            requests: The rows to simulate, in order.
            timeout: Seconds after which one simulation fails.
            poll_seconds: Seconds after which this returns, even if a simulation is running.
            reports_load: Also return when the simulator has loaded, so that the caller can time the simulation alone.
        """
        deadline, queue, report = time.monotonic() + poll_seconds, deque(requests), WorkerReport([], [])
        try:
            while self._request or queue:
                if not self._request:
                    self._start_request(queue.popleft())
                was_loading = self._is_loading
                self._await_reply(deadline, timeout, report)
                if time.monotonic() >= deadline or (reports_load and was_loading and not self._is_loading):
                    break
        except SimulatorError as error:
            report.load_error = f"the simulator does not load on {self._name}: {error}"
            self.close()
        report.running = self._request.row if self._request else None
        report.is_loaded = bool(self._process) and not self._is_loading
        return report

    def run_with_watchdog(
        self, requests: Sequence[SimulationRequest], timeout: float, poll_seconds: float
    ) -> WorkerReport:
        """Run simulations, and then start a watchdog timer.

        If the driver does not poll within `simulator.cut_off` seconds, the worker exits with status 1, which terminates
        the simulation.

        Args:
            requests: The rows to simulate, in order.
            timeout: Seconds after which one simulation fails.
            poll_seconds: Seconds after which this returns, even if a simulation is running.
        """
        if self._watchdog:
            self._watchdog.cancel()
        report = self.run_simulations(requests, timeout, poll_seconds, reports_load=True)
        if report.running is not None:
            self._watchdog = threading.Timer(self._spec.table["cut_off"] - poll_seconds, os._exit, [1])
            self._watchdog.start()
        return report

    def compute_checkpoint_digest(self, row: int) -> str:
        """Return the digest of the checkpoint of the row with index `row`, or "" if there is none."""
        return self._get_work_directory(self._process).compute_checkpoint_digest(row) if self._process else ""

    def close(self) -> None:
        """Terminate the subprocess and any running simulation."""
        if self._process:
            self._process.close(self._grace + 2)
        self._process = self._request = None

    def _get_work_directory(self, process: SubprocessProxy) -> WorkDirectory:
        return WorkDirectory(self._spec.work_directory or process.scratch)

    def _start_request(self, request: SimulationRequest) -> None:
        if self._process and self._process.poll(0):
            self.close()  # It exited while idle, so this request is not the cause.
        if not self._process:
            self._process, self._is_loading = _start_subprocess(self._spec, self._grace), True
        else:
            self._process.clear_output()
        self._request, self._start_time, self._monotonic_start = request, time.time(), time.monotonic()
        params, seed, fast_values = request.params, request.seed, request.fast_values
        if request.kept_maps:
            self._process.send("summarise", request.kept_maps, params, seed, fast_values, request.first_draw)
            return
        work = self._get_work_directory(self._process)
        checkpoint = work.get_checkpoint_directory(request.row) if self._spec.table["checkpoint"] else None
        keep_maps, matched_row = self._spec.table["keep_maps"], request.row if request.is_matched else None
        self._process.send(
            "run_with_checkpoint", checkpoint, params, seed, keep_maps, request.is_cheap, fast_values, matched_row
        )

    def _await_reply(self, deadline: float, timeout: float, report: WorkerReport) -> None:
        """Wait until `deadline` for the next reply, and add the request to `report` if it has ended."""
        process, request = self._process, self._request
        assert process and request
        effective_timeout = max(timeout, MIN_LOAD_TIMEOUT) if self._is_loading else timeout
        message, is_alive, outcomes = "", True, report.finished
        result: SimulationResult | None = None
        if process.poll(min(deadline, self._monotonic_start + effective_timeout) - time.monotonic()):
            try:
                reply = process.receive()
                if self._is_loading:
                    self._is_loading, self._start_time, self._monotonic_start = False, time.time(), time.monotonic()
                    return
                result = reply
            except (ResultError, ChildProcessError, SimulatorError) as error:
                message, is_alive = str(error), not isinstance(error, ExitError)
                if isinstance(error, UnfinishedError) or (isinstance(error, ExitError) and error.is_from_outside):
                    outcomes = report.killed
        elif time.monotonic() < self._monotonic_start + effective_timeout:
            return
        else:
            message = f"still running after {effective_timeout:g} s, its time limit (simulator.timeout)"
            is_alive = False
        output = "" if result else process.read_output()
        if self._is_loading and outcomes is not report.killed:
            raise SimulatorError(f"{message}\n{output}".rstrip())
        message = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        timing = self._start_time, time.time()
        outcome = Outcome(request.row, None, 1, *timing, self._name, message, output)
        outcomes.append(replace(outcome, **result._asdict()) if result else outcome)
        self._request = None
        if not is_alive:
            self.close()
