"""The program of one job: it runs one simulation on the job's first node, and saves the result.

It exits with 0 only if it has saved a report. An interrupted job saves none, since whatever a simulator returns after
Slurm has signalled it may be incomplete.
"""

import contextlib
import dataclasses
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from lensloop.orchestrator.execution.batch_backend.files import JobFiles
from lensloop.orchestrator.execution.processes.worker import Worker

POLL_INTERVAL_SECONDS = 10.0
GRACE_SECONDS = 25.0
"""A simulator may write a checkpoint for this long after SIGTERM. By default Slurm sends SIGKILL after 30 s."""
SIGNAL_DELAY_SECONDS = 2.0
"""Slurm signals a job's steps before its batch script, so a failure is believed only after this long."""


def run_job(files: JobFiles) -> None:
    """Run the job whose directory is `files`. Raise `SystemExit` if it is interrupted or revoked."""

    def raise_exit(signal_number: int, _: object) -> NoReturn:
        signal.signal(signal_number, signal.SIG_IGN)
        raise SystemExit(128 + signal_number)

    signal.signal(signal.SIGTERM, raise_exit)
    start_time = time.monotonic()
    spec, job_input = files.read_input()
    # Every node of the job must see the workspace and the working directory.
    spec = dataclasses.replace(spec, table=spec.table | {"scratch": spec.table["scratch"] or str(files.path)})
    with contextlib.closing(Worker(spec, GRACE_SECONDS)) as worker:
        report = worker.run_simulations([job_input.request], job_input.timeout, 0)
        while True:
            with contextlib.suppress(OSError):  # A fault of the file system must not end the simulation.
                files.write_elapsed_seconds(time.monotonic() - start_time)
                if files.is_revoked():
                    sys.exit("the driver has revoked this job")
            if report.running is None:
                break
            report = worker.run_simulations([], job_input.timeout, POLL_INTERVAL_SECONDS)
    if not (report.finished and report.finished[0].summary is not None):
        time.sleep(SIGNAL_DELAY_SECONDS)
    while True:
        try:
            return files.write_report(report)
        except FileNotFoundError:
            raise
        except OSError as error:  # The result cost node-hours, so it waits for a full disk until the time limit.
            with contextlib.suppress(OSError):
                print(f"cannot save the result: {error}", flush=True)
            time.sleep(POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    run_job(JobFiles(Path(sys.argv[1])))
