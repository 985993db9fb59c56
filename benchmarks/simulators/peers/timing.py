"""The timing report that `speed.py` parses from each subprocess."""

import json
import re
import time
from pathlib import Path


def report_timing(function, repeat_count=1):
    """Print the fastest of some calls, and the peak memory of this process so far."""
    times = []
    for _ in range(repeat_count):
        cpu, wall = time.process_time(), time.perf_counter()
        function()
        times.append((time.process_time() - cpu, time.perf_counter() - wall))
    # Unlike ru_maxrss, this is not inherited from the parent.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    cpu, wall = map(min, zip(*times, strict=True))
    print(json.dumps({"CPU s": cpu, "wall s": wall, "MB": peak}))
