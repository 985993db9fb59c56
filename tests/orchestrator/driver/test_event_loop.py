"""End-to-end runs on the shared cluster, with the stub learner."""

import json
import os
import re
from collections import Counter

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.config.seeds import generate_row_seeds
from lensloop.orchestrator.execution import limits
from lensloop.orchestrator.execution.ray_backend import executor
from lensloop.orchestrator.execution.ray_backend.connection import Connection
from lensloop.orchestrator.execution.ray_backend.node import NodeOptions
from tests.support import cases


@pytest.fixture(scope="module", autouse=True)
def _ray_connection(cluster):
    """One connection for every run here, as in a program that has called `ray.init` itself."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster[0].items():
            patch.setenv(name, value)
        with Connection(cluster[1], NodeOptions()).open():
            yield


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"


FAULT_INJECTION = """
os.chdir(os.environ["LENSLOOP_CONFIG_DIR"])
call_index = open("calls.txt").read().split().index(str(seed))
if call_index == 10: raise RuntimeError("no halo")
if call_index == 12: x[0] = np.nan
if call_index == 14: x = x[:2]
if call_index == 16: os.kill(os.getpid(), signal.SIGSEGV)
if call_index == 18: time.sleep(1000)
if call_index == 20: os.kill(os.getpid(), signal.SIGKILL)
if call_index == 5 and not os.path.exists("lost"):
    open("lost", "w").close()
    from lensloop.storage.reader import Store
    os.kill(int(Store("run.zarr").column("worker")[0].split(":")[1]), signal.SIGKILL)
    time.sleep(1000)
if call_index < 6: time.sleep(0.3)
"""


def test_each_fault_fails_one_row_and_lost_rows_are_retried(cli, tmp_path, store):
    config = cases.write_case(tmp_path, FAULT_INJECTION, keys="timeout = 3\ncut_off = 10")
    assert cli("run", config, "--store", store, "--workers", 1)[0] == 0
    status = json.loads(cli("status", store, "--json")[1])
    assert (status["state"], status["simulations"]["done"], status["simulations"]["failed"]) == ("finished", 34, 6)
    for fragment in ("no halo", "NaN", "returned 2 values", "signal 11", "time limit", "lost on each of 3 tries"):
        assert sum(fragment in failure["message"] for failure in status["failures"]) == 1
    rows, counts = lensloop.open(store).simulations, Counter(cases.read_call_seeds(tmp_path))
    assert rows.attempts.values.tolist() == [counts[seed] for seed in rows.seed.values]
    assert sorted(counts.values())[-3:] == [1, 2, 3]
    assert (rows.status[5], rows.attempts[5]) == (1, 2)


def test_overdue_straggler_blocks_no_round_and_succeeds(tmp_path, store, monkeypatch, caplog):
    for name, value in {"MIN_TIMEOUT_SECONDS": 1, "TIMEOUT_FACTOR": 0, "EXTENSION_FACTOR": 300}.items():
        monkeypatch.setattr(limits, name, value)
    (slow_seed,) = generate_row_seeds(1, 6, np.zeros(0, int))[5:]
    body = f"while seed == {slow_seed} and not os.path.exists({str(store / 'rounds/1')!r}): time.sleep(0.05)"
    run = lensloop.run(cases.write_case(tmp_path, body), store, workers=2)
    assert 5 in run.store.manifest.rounds[1]["skipped"]
    assert run.status()["simulations"]["done"] == len(cases.read_call_seeds(tmp_path)) == 40
    assert "row 5 has run for" in caplog.text


def test_always_failing_simulator_stops_run_and_resumes_after_fix(cli, tmp_path, store):
    config = cases.write_case(tmp_path, "raise OSError('no licence')")
    exit_status, _, stderr = cli("run", config, "--store", store, "--workers", 2)
    assert (exit_status, lensloop.status(store)["state"]) == (1, "failed")
    assert "OSError: no licence" in stderr
    assert 8 <= len(cases.read_call_seeds(tmp_path)) <= 12
    cases.replace_text(tmp_path / "simulator.py", "raise OSError('no licence')", "")
    assert lensloop.resume(store, workers=1).status()["simulations"]["done"] == 40


def test_wrong_observation_length_stops_run_and_keeps_first_result(cli, tmp_path, store):
    config = cases.write_case(tmp_path)
    (tmp_path / "observed.txt").write_text("1 2 3 4")
    exit_status, _, stderr = cli("run", config, "--store", store, "--workers", 1)
    assert (exit_status, len(cases.read_call_seeds(tmp_path))) == (2, 1)
    assert cli("resume", store, "--simulations", 1)[0] == 2
    assert lensloop.status(store)["message"] in stderr and lensloop.status(store)["state"] == "failed"
    assert "observed.txt has 4 values, but the simulator returned 3" in stderr
    (tmp_path / "observed.txt").write_text("1 2 3")
    assert lensloop.resume(store, config=config, workers=1).status()["simulations"]["done"] == 40
    assert len(cases.read_call_seeds(tmp_path)) == 40


def test_tolerance_stops_run_and_new_budget_resumes_it(cli, tmp_path, store):
    config = cases.write_case(tmp_path, budget=400)
    cases.replace_text(config, "[budget]", "[budget]\ntolerance = 0.15")
    assert "Finished early, at the tolerance" in cli("run", config, "--store", store, "--workers", 2)[1]
    early_contents = cases.read_run_contents(store)
    assert 10 / 0.15 < early_contents["rounds"][-1]["uses"] == len(cases.read_call_seeds(tmp_path)) < 400
    assert re.search("never overwritten; .* `lensloop resume", cli("run", config, "--store", store)[2])
    assert lensloop.resume(store).status()["round"] == len(early_contents["rounds"]) - 1

    cases.replace_text(config, "tolerance = 0.15", "")
    status = lensloop.resume(store, config=config, simulations=500).status()
    assert (status["stopped_by"], status["simulations"]["done"], len(cases.read_call_seeds(tmp_path))) == (
        "budget",
        500,
        500,
    )
    assert cases.read_run_contents(store)["rows"].items() >= early_contents["rows"].items()


def test_resources_reach_simulator_and_learner(tmp_path, store, monkeypatch):
    body = "x = np.r_[x[0], len(os.environ['CUDA_VISIBLE_DEVICES'].split(',')), int(os.environ['OMP_NUM_THREADS'])]"
    keys = 'cpus = 2\ngpus = 1\nmemory_gb = 0.1\nsummarise = "summary.py:keep"\nkeep_maps = true\n[learner]\ngpus = 1'
    config = cases.write_case(tmp_path, body, keys=keys)
    (tmp_path / "summary.py").write_text("def keep(maps, params, seed): return maps['map']")
    run = lensloop.run(config, store, workers=1)
    summary = run.simulations.summary.values[:, 0]
    assert (summary[:, 1:] == [1, 2]).all()
    np.testing.assert_array_equal(run.maps(39)["map"], summary[39])
    assert run.round().attrs["gpus"] in ("0", "1")
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_node_with_different_version_is_rejected(tmp_path, store, monkeypatch):
    monkeypatch.setattr(executor, "__version__", "9.9")
    with pytest.raises(lensloop.BAD_INPUT, match=f"has lensloop {lensloop.__version__}, not 9.9"):
        lensloop.run(cases.write_case(tmp_path), store, workers=1)
    assert not cases.read_call_seeds(tmp_path)
