"""Write small configs, run the CLI on them in subprocesses, and read the results, for tests and benchmarks."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil

from lensloop.storage.errors import StoreError
from lensloop.storage.reader import Store

ROOT = Path(__file__).resolve().parents[2]
LENSLOOP = str(Path(sys.executable).with_name("lensloop"))
STUB_LEARNER_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).with_name("stub_learner"))}
"""The environment in which runs use the stub learner."""

SIMULATOR = """\
import os, signal, subprocess, sys, time
import numpy as np

def simulate(params, seed):
    with open({calls!r}, "a") as calls:
        calls.write(f"{{seed}}\\n")
    a, b, rng = params["a"], params["b"], np.random.default_rng(seed)
    x = np.array([a, b, a + b]) + 0.1 * rng.standard_normal(3)
{body}
    return x
"""
CONFIG = """\
seed = 1
[parameters]
a = {{ uniform = [-1, 1] }}
b = {{ uniform = [-1, 1] }}
c = 2.5
[observation]
vector = "observed.txt"
[budget]
simulations = {budget}
[simulator]
python = "simulator.py:simulate"
{keys}
"""


def write_case(directory, body="", budget=40, keys=""):
    """Write a config, an observation and a simulator that logs each seed to calls.txt. Return the config's path.

    Args:
        directory: The directory to write; it is created if absent.
        body: Python statements that the simulator executes before it returns `x`.
        budget: The value of `budget.simulations`.
        keys: Additional TOML lines for `[simulator]`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    body = textwrap.indent(textwrap.dedent(body), "    ")
    (directory / "simulator.py").write_text(SIMULATOR.format(calls=str(directory / "calls.txt"), body=body))
    (directory / "observed.txt").write_text("0.2 -0.3 -0.1\n")
    (directory / "run.toml").write_text(CONFIG.format(budget=budget, keys=keys))
    return directory / "run.toml"


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def read_call_seeds(directory):
    """Return the seed of each simulator call that is logged in `directory`."""
    path = directory / "calls.txt"
    return [int(seed) for seed in path.read_text().split()] if path.exists() else []


class Shell:
    """Runs subprocesses in `cwd` with the additional `environment`, under a command `prefix` such as nsenter."""

    def __init__(self, environment=None, prefix=(), cwd=None):
        self.environment, self.prefix, self.cwd = dict(environment or {}), list(prefix), cwd

    def spawn(self, *command, **keywords):
        keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | keywords
        command = [*self.prefix, *map(str, command)]
        return subprocess.Popen(command, env=os.environ | self.environment, cwd=self.cwd, text=True, **keywords)

    def execute(self, *command, code=0, timeout=600):
        with kill_on_exit(self.spawn(*command)) as process:
            stdout, stderr = process.communicate(timeout=timeout)
        assert code is None or process.returncode == code, f"{command} exited {process.returncode}:\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def start(self, *arguments, **keywords):
        return kill_on_exit(self.spawn(LENSLOOP, *arguments, **keywords))

    def __call__(self, *arguments, **keywords):
        return self.execute(LENSLOOP, *arguments, **keywords)

    def time_command(self, *arguments, **keywords):
        """Return the wall time, in seconds, of lensloop with `arguments`. `keywords` go to `execute`."""
        start = time.perf_counter()
        self(*arguments, **keywords)
        return time.perf_counter() - start

    def read_status(self, store):
        """Return the output of `status --json` for `store`, or None if the command fails."""
        result = self("status", store, "--json", code=None)
        return json.loads(result.stdout) if result.returncode == 0 else None

    def read_contents(self, store):
        """Return `read_run_contents(store)`, evaluated in this shell's namespaces."""
        if not self.prefix:
            return read_run_contents(store)
        script = f"import json, sys; sys.path.insert(0, {str(ROOT)!r}); from tests.support import cases; "
        script += "print(json.dumps(cases.read_run_contents(sys.argv[1])))"
        return json.loads(self.execute(sys.executable, "-c", script, store).stdout)


@contextlib.contextmanager
def kill_on_exit(process):
    """Yield the Popen `process`, and kill it when the block exits."""
    with process:
        try:
            yield process
        finally:
            process.kill()


def read_run_contents(location):
    """Return the deterministic content of the store at `location`: finished rows by seed, rounds and posteriors."""
    store = Store(location)
    status, theta, seeds = store.column("status"), store.column("theta"), store.column("seed")
    summary, realisations = store.summaries()
    is_matched = store.column("digest") != 0
    keys = [f"{seed}/{row}" if is_matched[row] else str(seed) for row, seed in enumerate(seeds)]
    done_keys = [keys[row] for row in np.flatnonzero(status == 1)]
    assert len(set(done_keys)) == len(done_keys), "duplicate seeds; expected a distinct seed for each unmatched row"
    return {
        "rows": {
            keys[row]: [int(row), theta[row].tolist(), summary[row, : realisations[row]].tolist()]
            for row in np.flatnonzero(status)
        },
        "rounds": store.manifest.rounds,
        "posteriors": [store.attrs(f"rounds/{i}").get("posterior") for i in range(len(store.manifest.rounds))],
    }


def count_finished_rows(location):
    """Return the number of finished rows of the store at `location`; 0 if it does not exist."""
    try:
        return int(np.count_nonzero(Store(location).column("status")))
    except StoreError:
        return 0


def wait_until(condition, timeout=300, interval=0.05):
    """Call `condition` every `interval` seconds, and return its first true result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)
    return result


def find_process_tree(directory):
    """Return the processes whose command lines contain `directory`, such as a run's TMPDIR, and their descendants."""
    matches = set()
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            if any(str(directory) in part for part in process.info["cmdline"] or ()):
                matches |= {process, *process.children(recursive=True)}
    return matches


def filter_alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]
