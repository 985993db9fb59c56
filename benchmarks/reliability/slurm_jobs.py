"""Run configs/mpi under Slurm with driver kills, cancellations and time limits, and compare it with an unbroken run.

    python -m benchmarks.reliability.slurm_jobs [--kills 20] [--budget 48] [--stub-learner]

It needs root, Slurm and MPICH. It fails if a row is lost or has two jobs at once, if a checkpointed step runs
again, or if any row or round differs. Jobs are counted from Slurm's own log, and steps from the program's.
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import time
from collections import Counter

import psutil

from lensloop.storage.reader import Store
from tests.support import cases, hosts
from tests.support.faults import slurm_trial

SLOW_JOB_IDS = ("5", "14")
"""These reach their time limit after one or two steps: it is 60 s, and Slurm checks it every 30 s."""
SETUP = f"case $SLURM_JOB_ID in {'|'.join(SLOW_JOB_IDS)}) export STEP_SECONDS=40;; *) export STEP_SECONDS=1.5;; esac"
_SLOW_SBATCH = '#!/bin/sh\nsleep 0.4\n{sbatch} "$@"\nstatus=$?\nsleep 0.4\nexit $status\n'
"""A busy controller's latency, so that a kill can fall before or after the creation of a job."""


def list_submitters(driver: subprocess.Popen) -> list[psutil.Process]:
    """Return the processes of the submission that `driver` has under way, if any."""
    for child in psutil.Process(driver.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "--no-requeue" in child.cmdline():
                return [child, *child.children(recursive=True)]
    return []


def interrupt_driver(shell: hosts.Host, driver: subprocess.Popen, kind: str, rng: random.Random) -> None:
    """Kill `driver` at the moment that `kind` names, and cancel a running job of `shell` half of the time."""
    if kind == "at random":
        time.sleep(rng.uniform(1, 8))
    else:
        cases.wait_until(lambda: driver.poll() is not None or list_submitters(driver), interval=0.2)
        time.sleep(rng.uniform(0, 0.6))
    submitters = list_submitters(driver) if kind == "with its sbatch" else []
    assert driver.poll() is None, f"the run ended before the last kill:\n{driver.stderr.read()}"
    driver.kill()
    for process in submitters:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    if rng.random() < 0.5 and (job_ids := set(slurm_trial.list_running_jobs(shell)).difference(SLOW_JOB_IDS)):
        shell.execute("scancel", min(job_ids, key=int))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--budget", type=int, default=48)
    parser.add_argument("--stub-learner", action="store_true")
    options = parser.parse_args()
    environment, rng = cases.STUB_LEARNER_ENVIRONMENT if options.stub_learner else {}, random.Random(0)
    with hosts.make_short_directory() as directory, hosts.start_slurm_host(environment, cpus=4) as shell:
        (directory / "bin").mkdir()
        (directory / "bin" / "sbatch").write_text(_SLOW_SBATCH.format(sbatch=shutil.which("sbatch")))
        (directory / "bin" / "sbatch").chmod(0o755)
        shell.environment["PATH"] = f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
        config = slurm_trial.write_mpi_case(directory / "broken", options.budget, SETUP)
        store, known_rows, kill_counts = directory / "broken.zarr", {}, Counter()
        command = ["run", config, "--store", store, "--resume"]
        for index in range(options.kills):
            kind = "with its sbatch" if index % 10 == 7 else "while submitting" if index % 2 else "at random"
            with shell.start(*command, stdout=subprocess.DEVNULL) as driver:
                interrupt_driver(shell, driver, kind, rng)
            kill_counts[kind] += 1
            rows = cases.read_run_contents(store)["rows"] if cases.count_finished_rows(store) else {}
            assert rows.items() >= known_rows.items(), "a finished simulation was lost or changed"
            known_rows = rows
            print(f"Kill {index + 1}, {kind}: {len(rows)} rows have finished.", flush=True)
        shell(*command)
        cases.wait_until(lambda: not shell.execute("squeue", "-h").stdout, interval=0.5)
        jobs, steps = slurm_trial.read_job_log(shell), slurm_trial.read_step_log(config.parent)
        status, contents = shell.read_status(store), cases.read_run_contents(store)
        attempt_count = int(Store(store).column("attempts").sum())

        reference_store = directory / "unbroken.zarr"
        shell("run", slurm_trial.write_mpi_case(directory / "unbroken", options.budget), "--store", reference_store)
        is_equal = contents == cases.read_run_contents(reference_store)
    duplicate_count, repeated_count = slurm_trial.count_duplicate_jobs(jobs), slurm_trial.count_repeated_steps(steps)
    states, rank_counts = Counter(job.state for job in jobs), {ranks for *_, ranks in steps}
    print(f"Kills of the driver: {dict(kill_counts)}. Jobs, with the mock's: {dict(states)}.")
    print(f"{status['simulations']['done']} of {options.budget} rows are done, in {attempt_count} jobs.")
    print(f"Steps: {dict(Counter(event for event, *_ in steps))}, on {rank_counts} ranks.")
    print(f"{duplicate_count} duplicate jobs, and {repeated_count} checkpointed steps repeated.")
    print(f"Every row and round equals the unbroken run's: {is_equal}. Last posterior: {contents['posteriors'][-1]}")
    print(f"Jobs in `status`: {status.get('jobs')}")
    assert status["simulations"]["done"] == options.budget and is_equal and not duplicate_count + repeated_count
    assert states["TIMEOUT"] and states["CANCELLED"], "the trial did not interrupt jobs in both ways"


if __name__ == "__main__":
    main()
