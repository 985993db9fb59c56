"""CPU and wall time of both DES–Planck tensions from a cold start, beside tensiometer's flow.

python benchmarks/interpret/speed.py PLANCK_ROOT DES_ROOT --peer PYTHON_WITH_TENSIOMETER
"""

import argparse
import json
import os
import resource
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

CASES = (["omegam", "sigma8"], ["omegabh2", "omegach2", "theta", "tau", "logA", "ns"])


def measure_command(command):
    """Return the tension, CPU seconds and wall seconds of `command`, on one thread and with empty caches."""
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.run(command, env=os.environ | threads | {"XDG_CACHE_HOME": cache}, capture_output=True)
    if process.returncode:
        raise SystemExit(process.stderr.decode()[-2000:])
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return json.loads(process.stdout.splitlines()[-1])["sigma"], seconds, time.monotonic() - start


def format_result(sigma, cpu_seconds, wall_seconds):
    return f"{sigma:.2f}σ in {cpu_seconds:.1f} CPU s ({wall_seconds:.1f} s wall)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chains", nargs=2)
    parser.add_argument("--peer", required=True)
    options = parser.parse_args()
    lensloop = Path(sysconfig.get_path("scripts"), "lensloop")
    for params in CASES:
        lensloop_result = measure_command([lensloop, "tension", *options.chains, "--params", *params, "--json"])
        peer_result = measure_command([options.peer, Path(__file__).with_name("peer.py"), *options.chains, *params])
        print(
            f"{len(params)} parameters: lensloop {format_result(*lensloop_result)}, "
            f"tensiometer {format_result(*peer_result)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
