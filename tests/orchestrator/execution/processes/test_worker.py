"""A worker and its subprocess, with no Ray."""

import contextlib
import json
import math
import os
import sys

import numpy as np
import psutil
import pytest

import lensloop
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
from tests.support import cases

FAULTS = """
if seed == 1: print("almost there"); raise KeyError("halo")
if seed == 2: x[1] = np.nan
if seed == 3: import ctypes; ctypes.string_at(0)
if seed == 4: print("stuck"); time.sleep(1000)
if seed == 5: sys.exit(3)
if seed == 6: return None
if seed == 7: return np.ones((2, 2, 2))
if seed == 8: os.kill(os.getpid(), signal.SIGKILL)
if seed == 9: return [x, x + 1]
if seed == 10: return [float(os.environ[name]) for name in ("OMP_NUM_THREADS", "PJRT_NPROC")]
if seed == 11:
    subprocess.run(["sh", "-c", "setsid sleep 1000 & echo $! > $LENSLOOP_CONFIG_DIR/orphan"])
    time.sleep(1000)
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("worker")


@pytest.fixture(scope="module")
def worker(directory):
    with contextlib.closing(
        Worker(load_config(cases.write_case(directory, FAULTS, keys="cpus = 3")).simulator_spec)
    ) as worker:
        yield worker


def run_seeds(worker, *seeds, timeout=60, poll_seconds=math.inf):
    return worker.run_simulations(
        [SimulationRequest(seed, {"a": 0.1, "b": 0.2}, seed) for seed in seeds], timeout, poll_seconds
    )


@pytest.mark.parametrize(
    ("seed", "message", "output"),
    [
        (1, "KeyError: 'halo'", "almost there\nTraceback"),
        (2, "NaN", ""),
        (3, "signal 11", "simulator.py"),
        (4, "still running after 2 s", "stuck"),
        (5, "status 3", ""),
        (6, "NoneType", ""),
        (7, "shape (2, 2, 2)", ""),
    ],
)
def test_fault_fails_only_its_simulation(worker, seed, message, output):
    failed, following = run_seeds(worker, seed, 0, timeout=2 if seed == 4 else 60).finished
    assert failed.summary is None
    assert message in failed.message
    assert output in failed.output
    assert (following.summary.shape, following.message) == ((1, 3), "")


def test_external_kill_is_reported_as_killed(worker):
    report = run_seeds(worker, 8, 9)
    assert [outcome.row for outcome in report.killed] == [8]
    assert report.finished[0].summary.shape == (2, 3)


def test_thread_count_is_limited_to_cpus(worker):
    assert run_seeds(worker, 10).finished[0].summary.tolist() == [[3, 3]]


def test_slow_request_returns_queue_and_timeout_terminates_descendants(worker, directory):
    run_seeds(worker, 0)
    report = run_seeds(worker, 0, 11, 9, poll_seconds=1)
    assert ([outcome.row for outcome in report.finished], report.running) == ([0], 11)
    orphan = psutil.Process(
        int(cases.wait_until(lambda: (directory / "orphan").exists() and (directory / "orphan").read_text()))
    )
    assert "time limit" in run_seeds(worker, timeout=0.1).finished[0].message
    cases.wait_until(lambda: not cases.filter_alive([orphan]), 10)


_UNPOLLED_WORKER = """
import sys, time
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
Worker(load_config(sys.argv[1]).simulator_spec).run_with_watchdog([SimulationRequest(0, {"a": 0, "b": 0}, 0)], 1000, 0)
time.sleep(1000)
"""


def test_watchdog_stops_unpolled_worker(tmp_path, shell):
    config = cases.write_case(tmp_path, "time.sleep(1000)", keys=f"cut_off = 2\nscratch = '{tmp_path}'")
    shell.execute(sys.executable, "-c", _UNPOLLED_WORKER, config, code=1, timeout=60)
    cases.wait_until(lambda: not cases.find_process_tree(tmp_path) and not list(tmp_path.glob("ll-*")), 10)


def test_load_error_fails_no_row(tmp_path):
    config = cases.write_case(tmp_path)
    cases.replace_text(tmp_path / "simulator.py", "import os,", "import not_installed, os,")
    report = run_seeds(Worker(load_config(config).simulator_spec), 0)
    assert not report.finished
    assert "No module named 'not_installed'" in report.load_error


_COMMAND = """
import json, os, sys
json.dump([sys.argv[1:], os.getcwd(), os.listdir()], open(os.environ["LENSLOOP_CONFIG_DIR"] + "/seen.json", "w"))
if float(sys.argv[2]) < 0: sys.exit("negative")
if float(sys.argv[2]) > 0: open(sys.argv[-1], "w").write("1 2 3\\n4 5 6\\n")
"""


def test_command_gets_exact_values_empty_directory_and_no_shell(tmp_path):
    (tmp_path / "sim.py").write_text(_COMMAND)
    command = [sys.executable, "sim.py", "{folder}", "{a}", "--c={c}", "$HOME; {{a}} *", "{seed}", "{output}"]
    config = cases.write_case(tmp_path)
    cases.replace_text(config, 'python = "simulator.py:simulate"', f"command = {json.dumps(command)}")
    assert lensloop.simulate(config, {"a": 0.1 + 0.2, "b": 0}, 7)["summary"].tolist() == [[1, 2, 3], [4, 5, 6]]
    arguments, scratch, entries = json.loads((tmp_path / "seen.json").read_text())
    assert arguments[1:5] == ["0.30000000000000004", "--c=2.5", "$HOME; {a} *", "7"]
    assert entries == []
    assert not os.path.exists(scratch)  # noqa: PTH110
    for value, message in ((-1, "exited with status 1\nnegative"), (0, "wrote no {output} file")):
        with pytest.raises(lensloop.FAILED_RUN, match=message):
            lensloop.simulate(config, {"a": value, "b": 0}, 7)


def test_simulate_writes_builtin_summary_and_map(cli, tmp_path):
    at = ["--at", "omega_m=0.3", "--at", "sigma_8=0.8"]
    assert cli("simulate", cases.ROOT / "configs/demo.toml", *at, "--seed", 1, "--out", tmp_path / "one.npz")[0] == 0
    with np.load(tmp_path / "one.npz") as arrays:
        assert (len(arrays["summary"]), arrays["kappa"].shape) == (16, (2, 128, 128))
