"""Run the MPI example under Slurm, with kills of the driver and interruptions of its jobs."""

import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support import cases


@dataclass(frozen=True)
class JobEntry:
    """One line of Slurm's own log of completed jobs."""

    id: int
    run_id: str
    row: int
    state: str
    submit_time: str
    end_time: str


def write_mpi_case(directory, budget, setup="", max_jobs=4):
    """Copy and compile configs/mpi in `directory`, and return its config, whose program logs each step in steps.txt."""
    shutil.copytree(cases.ROOT / "configs" / "mpi", directory)
    subprocess.run(["mpicc", "-O2", "-o", "modes", "modes.c", "-lm"], cwd=directory, check=True)
    cases.replace_text(directory / "params.ini", "/dev/stdout", str(directory / "steps.txt"))
    for old, new in {
        '# setup = "module load mpich"': f"setup = '''{setup}'''",
        '"00:10:00"': '"00:01:00"',
        "max_jobs = 8": f"max_jobs = {max_jobs}\npoll_seconds = 0.5",
        "simulations = 24": f"simulations = {budget}\nlag = 0",
    }.items():
        cases.replace_text(directory / "run.toml", old, new)
    return directory / "run.toml"


def read_step_log(directory):
    """Return each line of the program's log as (event, simulation, step, rank count)."""
    path = directory / "steps.txt"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return [(event, (omega_m, seed), int(step), int(ranks)) for event, omega_m, seed, step, ranks in lines]


def count_repeated_steps(step_log):
    """Count the steps of `step_log` that started although a checkpoint already held them."""
    saved_steps, repeated_count = Counter(), 0
    for event, simulation, step, _ in step_log:
        if event == "saved":
            saved_steps[simulation] = step
        else:
            repeated_count += step <= saved_steps[simulation]
    return repeated_count


def read_job_log(shell):
    """Return a `JobEntry` for each job that has ended under the Slurm of `shell`."""
    path = Path(shell.environment["SLURM_CONF"]).with_name("jobs.txt")
    entries = []
    for line in path.read_text().splitlines() if path.exists() else []:
        values = dict(re.findall(r"(\w+)=(\S*)", line))
        _, run_id, row, _ = values["Name"].split("-")
        entries.append(
            JobEntry(int(values["JobId"]), run_id, int(row), *map(values.get, ("JobState", "SubmitTime", "EndTime")))
        )
    return sorted(entries, key=lambda entry: entry.id)


def count_duplicate_jobs(job_log, crashed_job_ids=()):
    """Count the jobs of `job_log` that were submitted before the row's previous job had ended, or after it completed.

    A job in `crashed_job_ids` completes with a failure of its program, and so may be followed by another.
    """
    previous_jobs, duplicate_count = {}, 0
    for entry in job_log:
        if previous := previous_jobs.get((entry.run_id, entry.row)):
            has_result = previous.state == "COMPLETED" and previous.id not in crashed_job_ids
            duplicate_count += has_result or entry.submit_time < previous.end_time
        previous_jobs[entry.run_id, entry.row] = entry
    return duplicate_count


def list_running_jobs(shell):
    """Return the ids of the jobs that are running under the Slurm of `shell`."""
    return shell.execute("squeue", "-h", "--states=RUNNING", "-o", "%i").stdout.split()
