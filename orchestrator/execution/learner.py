"""Typed requests to the learner, and the subprocess that runs them without blocking dispatch or signal handling.

Each request imports the learner in `compute_result`, so that only the subprocess loads JAX.
"""

import contextlib
import logging
import os
import threading
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.data.features import expand_features, restrict_features
from lensloop.learners.records import Record, Simulations, Task
from lensloop.learners.settings import require_user_components
from lensloop.orchestrator.errors import RunError
from lensloop.orchestrator.execution.limits import MAX_ATTEMPTS
from lensloop.orchestrator.execution.processes.subprocess_proxy import SubprocessProxy, make_limited_environment
from lensloop.simulators.user.results import ExitError

logger = logging.getLogger("lensloop")

REPEATABLE_XLA_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
"""Atomic additions, and kernels that are selected by timing, would make a resumed run differ from an unbroken one."""
_CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}


class LearnerRequest[Result](Protocol):
    """A picklable unit of work for the learner."""

    def compute_result(self) -> Result:
        """Do the work in the current process."""


class Learner(Protocol):
    """Runs requests, one at a time, in another process or on another node."""

    def run_request[Result](self, request: LearnerRequest[Result]) -> Result:
        """Block until a request has run, and return its result.

        Args:
            request: The work to do.
        """


@dataclass(frozen=True)
class GpuCheckRequest:
    """Verify that the learner can use the GPUs that `learner.gpus` asks for."""

    gpu_count: float

    def compute_result(self) -> None:
        """Raise `LearnerError` if JAX has no working GPU."""
        from lensloop.learners.numerics.devices import require_gpu

        require_gpu(self.gpu_count)


@dataclass(frozen=True)
class DesignRequest:
    """Design the first batch."""

    task: Task
    batch_size: int

    def compute_result(self) -> Record:
        """Return a round that has only the arrays of its proposals."""
        from lensloop.learners.acquisition.proposals import design_batch

        require_user_components(self.task.learner, self.task.acquisition)
        rng, used = np.random.default_rng(self.task.seed), np.empty((0, len(self.task.space.names)))
        return Record(design_batch(self.task, self.batch_size, rng, used), {})


@dataclass(frozen=True)
class FitRequest:
    """Fit one round, and propose its batch."""

    task: Task
    simulations: Simulations
    pending_theta: np.ndarray
    """Points of the rows that the round does not wait for, shape (row, parameter)."""
    batch_size: int
    previous_round: Record | None
    """The round to warm-start from."""
    maps: Maps | None = None
    """The CNN's inputs, if the summary "cnn" is used."""
    feature_indices: np.ndarray | None = None
    """The only features that the learner is given. The record still describes the whole data vector."""
    pending_seeds: np.ndarray | None = None
    """The seeds of the rows of `pending_theta`, shape (row,)."""

    def compute_result(self) -> Record:
        """Return the round's record."""
        if (indices := self.feature_indices) is not None:
            task, simulations = restrict_features(self.task, self.simulations, indices)
            record = replace(self, task=task, simulations=simulations, feature_indices=None).compute_result()
            return expand_features(record, indices, len(self.task.observed))
        arguments = (self.task, self.simulations, self.pending_theta, self.batch_size, self.previous_round)
        if self.maps is None:
            from lensloop.learners.round import learn_round

            return learn_round(*arguments, self.pending_seeds)
        from lensloop.learners.cnn.round import learn_map_round

        return learn_map_round(*arguments, self.maps, self.pending_seeds)


class _RequestServer:
    """The object that the subprocess serves."""

    def run_request[Result](self, request: LearnerRequest[Result]) -> Result:
        return request.compute_result()


def _make_gpu_environment() -> dict[str, str]:
    """Return the variables of a learner that may use a GPU. The user's own XLA_FLAGS come last, so they prevail."""
    return {
        "XLA_FLAGS": f"{REPEATABLE_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip(),
        # A GPU's default, TF32, keeps three digits, and a likelihood's mean may span a thousand σ.
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }


class LearnerProcess:
    """A `Learner` in a subprocess, which starts at the first request. It can also be a Ray actor.

    Args:
        cpus: Size of the learner's thread pools.
        gpus: Number of GPUs; with 0, JAX is restricted to the CPU.
    """

    def __init__(self, cpus: int, gpus: float) -> None:
        self._environment = make_limited_environment(cpus) | (_make_gpu_environment() if gpus else _CPU_ENVIRONMENT)
        self._process: SubprocessProxy | None = None
        self._is_stopped = False
        self._start_lock = threading.Lock()

    def run_request[Result](self, request: LearnerRequest[Result]) -> Result:
        """Return a request's result. Raise `RunError` if it fails, or if the subprocess dies `MAX_ATTEMPTS` times.

        Args:
            request: The work to do.
        """
        death_count = 0
        while True:
            process, is_new = self._ensure_process()
            try:
                if is_new:
                    process.call(_RequestServer)
                process.clear_output()
                return process.call(_RequestServer.run_request.__name__, request)
            except (ExitError, ChildProcessError) as error:
                hint = ", possibly out of memory" if isinstance(error, ExitError) and error.is_from_outside else ""
                message, output = f"the learner failed: {error}{hint}", process.read_output()
                self._process = None
                process.close()
                death_count += 1
                if not isinstance(error, ExitError) or death_count == MAX_ATTEMPTS or self._is_stopped:
                    raise RunError(f"{message}\n{output}".rstrip()) from None
                logger.warning("%s; restarting it", message)

    def _ensure_process(self) -> tuple[SubprocessProxy, bool]:
        """Return the subprocess, and whether it has just been started."""
        with self._start_lock:
            if self._is_stopped:
                raise RunError("the learner was stopped")
            is_new = self._process is None
            self._process = self._process or SubprocessProxy(self._environment)
            return self._process, is_new

    def terminate_process(self) -> None:
        """Terminate the subprocess without waiting. Thread-safe; a running request then raises `RunError`."""
        with self._start_lock:
            self._is_stopped = True
            if self._process:
                self._process.stop()

    def close(self) -> None:
        """Terminate the subprocess, and wait for it to exit."""
        self.terminate_process()
        if process := self._process:
            process.close()


def require_local_gpu(cpus: int, gpus: float) -> None:
    """Raise `LearnerError` if `gpus` is positive and a learner with `cpus` threads has no GPU on this machine."""
    if gpus:
        with contextlib.closing(LearnerProcess(cpus, gpus)) as learner:
            learner.run_request(GpuCheckRequest(gpus))
