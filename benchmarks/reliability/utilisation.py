"""Utilisation of 16 workers by 512 simulations that sleep 2 to 6 s each, under the real learner.

python -m benchmarks.reliability.utilisation
"""

import numpy as np

from lensloop.storage.reader import Store
from tests.support import cases, hosts

WORKER_COUNT, BUDGET = 16, 512


def main() -> None:
    with hosts.make_short_directory() as directory:
        config = cases.write_case(directory, "time.sleep(rng.uniform(2, 6))", BUDGET)
        cases.Shell()("run", config, "--store", directory / "run.zarr", "--workers", WORKER_COUNT)
        store = Store(directory / "run.zarr")
        started, finished = store.column("started"), store.column("finished")
    start_time, duration = started.min(), finished.max() - started.min()
    print(
        f"busy {np.sum(finished - started) / (WORKER_COUNT * duration):.1%} "
        f"of the {duration:.0f} s from the first to the last"
    )
    sample_times = start_time + np.arange(0.5, duration)
    running_counts = ((started < sample_times[:, None]) & (sample_times[:, None] < finished)).sum(axis=1)
    print("busy workers, second by second:", *running_counts)


if __name__ == "__main__":
    main()
