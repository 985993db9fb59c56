"""Run one simulation that belongs to no row, such as a mock observation."""

import contextlib
import math

from lensloop.orchestrator.execution.batch_backend.backend import simulate_as_job
from lensloop.orchestrator.execution.limits import RetryState
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.runner import SimulatorSpec
from lensloop.storage.outcome import Outcome


def simulate_point(spec: SimulatorSpec, params: dict[str, float], seed: int) -> Outcome:
    """Run the simulator `spec` at the values `params` with `seed`: as a job if it has `slurm`, or on this machine."""
    request, retry = SimulationRequest(0, params, seed), RetryState()
    if spec.table["slurm"]:
        return simulate_as_job(spec, request)
    with contextlib.closing(Worker(spec)) as worker:
        while True:
            report = worker.run_simulations([request], spec.table["timeout"] or math.inf, math.inf)
            if report.load_error:
                raise SimulatorError(report.load_error)
            if report.finished:
                return report.finished[0]
            # A program that stops itself after each checkpoint needs several calls.
            retry.record_interruption(worker.compute_checkpoint_digest(request.row))
            if retry.stalled_count:
                return report.killed[0]
