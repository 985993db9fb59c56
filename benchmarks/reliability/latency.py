"""How long commands take to start and to stop, with the stub learner.

python -m benchmarks.reliability.latency
"""

import signal
import time
from pathlib import Path

import numpy as np

from lensloop.storage.reader import Store
from tests.support import cases, hosts

IGNORE_SIGTERM = """
subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 1000"], start_new_session=True)
time.sleep(1000)
"""


def measure_startup(shell: cases.Shell, directory: Path) -> None:
    store, start = directory / "run.zarr", time.time()
    seconds = shell.time_command("run", cases.write_case(directory), "--store", store, "--workers", 2)
    first_start_seconds = Store(store).column("started").min() - start
    print(f"a run of 40 instant simulations: {seconds:.1f} s, of which {first_start_seconds:.1f} s before the first")
    for command in (["--help"], ["status", store]):
        print(f"{command[0]}: {np.median([shell.time_command(*command) for _ in range(5)]):.2f} s")


def measure_shutdown(shell: cases.Shell, directory: Path, signal_number: signal.Signals) -> None:
    """Each simulation has a child that has left its session and ignores SIGTERM."""
    config = cases.write_case(directory, IGNORE_SIGTERM)
    with shell.start("run", config, "--store", directory / "run.zarr", "--workers", 2) as driver:
        scratch = shell.environment["TMPDIR"]
        cases.wait_until(lambda: len(cases.read_call_seeds(directory)) == 2)
        time.sleep(0.5)
        processes, start = cases.find_process_tree(scratch), time.perf_counter()
        assert sum(process.name() == "sleep" for process in processes) == 2
        driver.send_signal(signal_number)
        driver.wait()
        exit_seconds = time.perf_counter() - start
        cases.wait_until(lambda: not cases.filter_alive(processes))
    cleanup_seconds = time.perf_counter() - start
    print(
        f"{signal_number.name}: the driver exits after {exit_seconds:.2f} s, "
        f"and all {len(processes)} processes after {cleanup_seconds:.2f} s"
    )


def main() -> None:
    with hosts.make_short_directory() as directory, hosts.make_short_directory() as scratch:
        shell = cases.Shell(cases.STUB_LEARNER_ENVIRONMENT | {"TMPDIR": str(scratch)})
        measure_startup(shell, directory / "overhead")
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
            measure_shutdown(shell, directory / signal_number.name, signal_number)


if __name__ == "__main__":
    main()
