"""100,000 instant simulations, against one plain Ray task and one Zarr write each; then `status` and `resume`.

    python -m benchmarks.reliability.throughput [--real-learner]

lensloop is timed from the command's start to its exit. The plain loop is timed on fewer rows, with Ray warm.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import zarr

from lensloop.orchestrator.execution.ray_backend.connection import Connection
from lensloop.orchestrator.execution.ray_backend.node import NodeOptions
from tests.support import cases, hosts

ROW_COUNT, BASELINE_ROW_COUNT, WORKER_COUNT = 100_000, 4_000, 2


def measure_baseline_rate(directory: Path) -> float:
    def simulate_row(row: int) -> tuple[int, np.ndarray]:
        return row, np.random.default_rng(row).standard_normal(3)

    array = zarr.create_array(str(directory / "plain.zarr"), shape=(BASELINE_ROW_COUNT, 3), chunks=(1, 3), dtype=float)
    with Connection(None, NodeOptions(cpus=WORKER_COUNT, is_private=True)).open() as ray:
        task = ray.remote(simulate_row)
        ray.get([task.remote(row) for row in range(100)])
        start = time.perf_counter()
        for result in [task.remote(row) for row in range(BASELINE_ROW_COUNT)]:
            row, values = ray.get(result)
            array[row] = values
        return BASELINE_ROW_COUNT / (time.perf_counter() - start)


def measure_resume_seconds(shell: cases.Shell, directory: Path, *options: object) -> float:
    """Return the seconds from the start of `resume` to its first simulation, which then hangs."""
    initial_size, start = (directory / "calls.txt").stat().st_size, time.perf_counter()
    with shell.start("resume", directory / "run.zarr", "--workers", WORKER_COUNT, *options) as driver:
        cases.wait_until(lambda: (directory / "calls.txt").stat().st_size > initial_size, 600)
        seconds = time.perf_counter() - start
        driver.terminate()
        driver.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real-learner", action="store_true")
    shell = cases.Shell({} if parser.parse_args().real_learner else cases.STUB_LEARNER_ENVIRONMENT)
    with hosts.make_short_directory() as directory:
        baseline_rate = measure_baseline_rate(directory)
        config, store = (
            cases.write_case(
                directory, "if os.path.exists(os.environ['LENSLOOP_CONFIG_DIR'] + '/hang'): time.sleep(600)", ROW_COUNT
            ),
            directory / "run.zarr",
        )
        seconds = shell.time_command("run", config, "--store", store, "--workers", WORKER_COUNT, timeout=3600)
        assert cases.count_finished_rows(store) == len(cases.read_call_seeds(directory)) == ROW_COUNT
        print(
            f"plain {baseline_rate:.0f} a second; "
            f"lensloop {ROW_COUNT / seconds:.0f}, {ROW_COUNT / seconds / baseline_rate:.1f} times as many"
        )
        print(f"{sum(path.is_file() for path in store.rglob('*'))} files")
        print(f"status: {np.median([shell.time_command('status', store) for _ in range(3)]):.2f} s", flush=True)
        (directory / "hang").touch()
        seconds = measure_resume_seconds(shell, directory, "--simulations", ROW_COUNT + 100)
        print(f"resume with a larger budget: {seconds:.1f} s")
        print(f"resume after a stop: {measure_resume_seconds(shell, directory):.1f} s")


if __name__ == "__main__":
    main()
