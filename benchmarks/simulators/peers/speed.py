"""Lognormal skies beside GLASS, and particle-mesh runs beside JaxPM: time, peak memory and agreement.

Each peer is named by the Python of a venv that has it. Every measurement is a fresh process with `--cores` threads, and
leaves out imports and compilation.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent


def run_measurement(python, script, cores, *arguments):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), str(cores))
    command = [python, "-W", "ignore::SyntaxWarning", SCRIPT_DIRECTORY / script, *map(str, arguments)]
    output = subprocess.run(command, env=os.environ | threads, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare_with_peer(label, script, peer, cores, *arguments):
    """Run lensloop, which writes the shared inputs, then the peer, then the check of the peer's results."""
    with tempfile.TemporaryDirectory() as directory:
        lensloop_result = run_measurement(sys.executable, script, cores, "lensloop", directory, *arguments)
        peer_result = run_measurement(peer, script, cores, "peer", directory, *arguments)
        agreement = run_measurement(sys.executable, script, cores, "check", directory, *arguments)
    comparisons = (
        f"{key} {lensloop_result[key]:.4g} against {peer_result[key]:.4g} "
        f"({peer_result[key] / lensloop_result[key]:.1f} times)"
        for key in lensloop_result
    )
    print(f"{label}, {cores} core(s): {'; '.join(comparisons)}; {agreement}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glass", metavar="PYTHON")
    parser.add_argument("--jaxpm", metavar="PYTHON")
    parser.add_argument(
        "--mask", nargs=1, default=[], help="a footprint for the lognormal sky; by default the full sky"
    )
    parser.add_argument("--cores", type=int, nargs="+", default=[1])
    parser.add_argument("--nside", type=int, nargs="+", default=[256, 512])
    parser.add_argument("--mesh", type=int, nargs="+", default=[128, 256])
    args = parser.parse_args()
    for cores in args.cores:
        for nside in args.nside if args.glass else ():
            compare_with_peer(f"lognormal sky, nside {nside}", "versus_glass.py", args.glass, cores, nside, *args.mask)
        for mesh in args.mesh if args.jaxpm else ():
            compare_with_peer(f"128³ particles, mesh {mesh}³", "versus_jaxpm.py", args.jaxpm, cores, mesh)


if __name__ == "__main__":
    main()
