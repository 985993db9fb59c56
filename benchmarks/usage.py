"""What a command costs, with every process that it starts."""

import contextlib
import ctypes
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def build_lensloop_command(*arguments):
    """Return the command line that runs this environment's lensloop with `arguments`."""
    return [Path(sys.executable).with_name("lensloop"), *map(str, arguments)]


def become_subreaper():
    """Adopt orphaned descendants, such as Ray's and the learner's processes, so that their cost can be counted."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def measure_command(command, **options):
    """Run `command` with `subprocess.run`'s `options`, and return its wall time, CPU time and peak PSS as text.

    CPU time and PSS are summed over all descendants, and sampled four times a second.
    """
    become_subreaper()
    cpu_seconds, pss_totals, finished_event = {}, [0], threading.Event()
    existing_processes = set(psutil.Process().children(recursive=True))

    def sample_usage():
        while not finished_event.wait(0.25):
            pss_totals.append(0)
            for process in set(psutil.Process().children(recursive=True)) - existing_processes:
                with contextlib.suppress(psutil.Error):
                    cpu_seconds[process] = sum(process.cpu_times()[:2])
                    pss_totals[-1] += process.memory_full_info().pss

    threading.Thread(target=sample_usage).start()
    start = time.monotonic()
    try:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    finally:
        finished_event.set()
    return f"{time.monotonic() - start:.1f} s, {sum(cpu_seconds.values()):.1f} CPU s, {max(pss_totals) / 1e9:.2f} GB"
