"""The CPU time of the learner at 1,024 simulations and of sbi at its best score, in turns, each in a fresh process.

The learner's figure is its whole process: imports, tracing, the simulator and scoring. sbi's leaves its imports out.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent


def run_timed(*command):
    before = os.times()
    row = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    return row | {"process": sum(os.times()[2:4]) - sum(before[2:4])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("python", help="a Python that has sbi")
    parser.add_argument("--cases", type=int, default=3)
    options = parser.parse_args()
    for case in range(options.cases):
        lensloop_row = run_timed(
            sys.executable, SCRIPT_DIRECTORY / "accuracy.py", options.problem, 1024, "--first", case, "--cases", 1
        )
        sbi_row = run_timed(options.python, SCRIPT_DIRECTORY / "peer.py", options.problem, "snpe", 4096, case)
        seconds, sbi_seconds = lensloop_row["process"], sbi_row["cpu"]
        print(f"lensloop {seconds:.1f} s, sbi {sbi_seconds:.1f} s: {seconds / sbi_seconds:.2f}")
