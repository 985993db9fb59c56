"""Measure what a call, a commit and a round cost, and predict where 1,000 and 10,000 workers saturate.

python -m benchmarks.reliability.scaling
"""

import contextlib
import itertools
import math
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.records import Simulations
from lensloop.learners.round import learn_round
from lensloop.orchestrator.campaign.schedule import compute_default_lag, plan_steps
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution.processes.worker import SimulationRequest
from lensloop.orchestrator.execution.ray_backend import executor as ray_executor
from lensloop.storage.outcome import Outcome
from lensloop.storage.writer import Writer
from tests.support import cases, hosts

FEATURE_COUNT, CALL_COUNT, ROWS_PER_WORKER = 100, 2000, 32
ROW_COUNTS = (1000, 10_000, 100_000)


def measure_call_seconds(inputs: ResolvedConfig) -> float:
    """The driver's CPU seconds, Ray's threads included, for one unbatched call, as for a slow simulation."""
    arrived, received_count, start = threading.Event(), 0, 0.0
    with mock.patch.object(ray_executor, "MAX_BATCH_SIZE", 1):
        executor = ray_executor.RayExecutor(inputs.simulator_spec, 2, None, [], arrived.set)
        executor.set_start_limit(math.inf)
        for total in (100, 100 + CALL_COUNT):
            start = time.process_time()
            executor.submit_requests(
                [SimulationRequest(row, {"a": 0.0, "b": 0.0}, row) for row in range(received_count, total)], CALL_COUNT
            )
            while received_count < total:
                time.sleep(0.2)
                assert not executor.error, executor.error
                received_count += len(executor.collect_outcomes())
        seconds = (time.process_time() - start) / CALL_COUNT
        executor.close(20)
    return seconds


def measure_commit_seconds(directory: Path, row_count: int, running_count: int) -> float:
    """CPU seconds for one commit of `row_count` results, out of `running_count` concurrent rows."""
    rng, capacity = np.random.default_rng(0), ROWS_PER_WORKER * running_count
    with contextlib.closing(
        Writer.create(directory / f"{row_count}-{running_count}.zarr", ["a"], capacity, ({}, {}))
    ) as writer:
        writer.add_round({}, {}, 0, np.zeros((running_count, 1)), np.arange(running_count))
        outcomes = [Outcome(row, rng.random((1, FEATURE_COUNT)), 1, 1.0, 2.0, "node:1") for row in range(running_count)]
        writer.commit_results(outcomes[: running_count // 2 * 2 : 2])  # Chunks are half full on average.
        batches, start = (
            rng.permutation(range(1, running_count, 2))[: 4 * row_count].reshape(4, row_count),
            time.process_time(),
        )
        for batch in batches:
            writer.commit_results([outcomes[row] for row in batch])
        return (time.process_time() - start) / len(batches)


def measure_round_seconds(inputs: ResolvedConfig, row_count: int) -> float:
    """CPU seconds of a round that learns from `row_count` rows and proposes half as many."""
    rng = np.random.default_rng(0)
    theta = sample_prior_sobol(inputs.config.space, row_count, 0)
    summary = theta @ rng.standard_normal((2, FEATURE_COUNT)) + rng.standard_normal((row_count, FEATURE_COUNT))
    start = time.process_time()
    learn_round(
        inputs.task, Simulations(theta, summary[:, None], np.ones(row_count, int)), theta[:0], row_count // 2, None
    )
    return time.process_time() - start


def main() -> None:
    with hosts.make_short_directory() as directory:
        config = cases.write_case(directory, f"x = rng.random({FEATURE_COUNT})")
        np.savetxt(directory / "observed.txt", np.random.default_rng(1).standard_normal(FEATURE_COUNT))
        inputs = load_config(config)
        call_seconds = measure_call_seconds(inputs)
        print(f"a call: {1e3 * call_seconds:.2f} ms", flush=True)
        commit_seconds = {
            (r, w): measure_commit_seconds(directory, r, w) for r, w in itertools.product((1, 100), (1000, 10_000))
        }
        for (row_count, worker_count), seconds in commit_seconds.items():
            print(f"a commit of {row_count} rows among {worker_count}: {1e3 * seconds:.0f} ms", flush=True)
        measure_round_seconds(inputs, ROW_COUNTS[0])  # This one compiles.
        round_seconds = [measure_round_seconds(inputs, row_count) for row_count in ROW_COUNTS]
        print(
            "a round:",
            ", ".join(
                f"{s:.1f} s for {row_count} rows" for row_count, s in zip(ROW_COUNTS, round_seconds, strict=True)
            ),
        )
    for worker_count in (1000, 10_000):
        budget = ROWS_PER_WORKER * worker_count
        lag = compute_default_lag(worker_count, budget)
        max_training_rows = plan_steps(budget, 2, 0, worker_count, lag)[-2].training_row_count
        slope = math.log(round_seconds[-1] / round_seconds[-2]) / math.log(ROW_COUNTS[-1] / ROW_COUNTS[-2])
        fit_seconds = np.exp(np.interp(np.log(max_training_rows), np.log(ROW_COUNTS), np.log(round_seconds)))
        fit_seconds *= max(max_training_rows / ROW_COUNTS[-1], 1) ** slope
        # Waiting for a round's slowest row uses up one simulation's worth of the lag.
        learner_limit = fit_seconds / (lag / worker_count - 1)
        # Commits grow as the driver gets busy, so in the limit each row pays a hundredth of one at most.
        polling_fraction = (
            worker_count * call_seconds * ray_executor.POLLS_PER_CUT_OFF / inputs.simulator_spec.table["cut_off"]
        )
        driver_limit = (
            worker_count * (call_seconds + commit_seconds[100, worker_count] / 100) / (1 - polling_fraction)
            if polling_fraction < 1
            else math.inf
        )
        print(
            f"{worker_count} workers, {budget} simulations: "
            f"the driver saturates below {driver_limit:.1f} s a simulation, "
            f"and the learner, whose longest round of {max_training_rows} rows takes {fit_seconds:.0f} s, "
            f"below {learner_limit:.0f} s"
        )


if __name__ == "__main__":
    main()
