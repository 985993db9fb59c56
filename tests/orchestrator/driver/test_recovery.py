"""The driver with stragglers, a full disk, a dying learner and more workers, on an executor that the test controls."""

import contextlib
import errno
import itertools
import math
import os
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.history import build_replay_request
from lensloop.orchestrator.campaign.schedule import plan_steps
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.driver import event_loop
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.errors import RunError
from lensloop.orchestrator.execution.learner import LearnerProcess
from lensloop.orchestrator.execution.limits import MAX_ATTEMPTS
from lensloop.orchestrator.execution.protocol import ExecutorActivity, RunningSimulation
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.backends import retries
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store
from tests.support import cases

pytestmark = pytest.mark.usefixtures("stub_learner")


class GatedExecutor:
    """Its own backend. A row takes 1 s by its outcome, and runs as a straggler for as long as `is_held(row)`."""

    is_remote, error, started_count = False, None, math.inf

    def __init__(self, worker_count, is_held=lambda row: False):
        self.planned_worker_count, self.is_held, self.requests = worker_count, is_held, []

    @property
    def activity(self):
        rows = [request.row for request in self.requests if self.is_held(request.row)]
        running = tuple(RunningSimulation(row, "worker", 0.0) for row in rows)
        return ExecutorActivity(len(rows), running, elapsed_seconds=dict.fromkeys(rows, 30.0))

    def start_executor(self, spec, durations, notify):
        self.notify = notify
        return self

    def submit_requests(self, requests, future_row_count):
        self.requests += requests
        self.notify()

    def collect_outcomes(self):
        finished = [request for request in self.requests if not self.is_held(request.row)]
        self.requests = [request for request in self.requests if request not in finished]
        return [
            Outcome(request.row, np.random.default_rng(request.seed).random((1, 3)), 1, 0.0, 1.0, "worker")
            for request in finished
        ]

    def ignore_call(self, *arguments, **keywords):
        pass

    set_start_limit = acknowledge_rows = stop_dispatch = release_workers = close = ignore_call


@pytest.fixture
def campaign(tmp_path, monkeypatch):
    monkeypatch.setattr(event_loop, "COMMIT_INTERVAL_SECONDS", 0)
    config = load_config(cases.write_case(tmp_path, budget=40))
    with contextlib.closing(Campaign.create(tmp_path / "run.zarr", config)) as campaign:
        yield campaign


def run_driver(campaign, executor):
    event_loop.Driver(campaign, executor, ProgressDisplay(quiet=True)).run_campaign()


def test_rounds_skip_straggler_and_can_be_replayed(campaign):
    run_driver(campaign, GatedExecutor(2, lambda row: row == 3 and campaign.unspent_budget > 0))
    store = Store(campaign.store.location)
    rounds = store.manifest.rounds
    assert [entry.get("skipped") for entry in rounds] == [None, *[[3]] * (len(rounds) - 2), None]
    assert (rounds[1]["uses"], rounds[-1]["uses"]) == (17, 40)
    record = RunReader(store).get_round(1)
    assert record.count_training_simulations(store.manifest.is_cheap) == record.fit.checks.json["simulations"] == 16
    request = build_replay_request(store, 1)
    np.testing.assert_array_equal(request.pending_theta, store.column("theta")[[3, 17, 18, 19]])

    with contextlib.closing(LearnerProcess(1, 0)) as learner:

        def matches_stored_round(index):
            replayed, stored = learner.run_request(build_replay_request(store, index)), store.record(f"rounds/{index}")
            is_same_batch = np.array_equal(replayed.arrays["proposals"][1], stored[0]["proposals"][1])
            return is_same_batch and replayed.attrs == stored[1]

        assert all(map(matches_stored_round, range(1, len(rounds))))
        del rounds[1]["skipped"]
        assert not matches_stored_round(1)


def test_results_are_held_while_disk_is_full(campaign, monkeypatch):
    sync_file, failure_counter = os.fsync, itertools.count()

    def sync_unless_full(descriptor):
        if campaign.manifest.rows and next(failure_counter) < 500:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_file(descriptor)

    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", sync_unless_full)
    run_driver(campaign, GatedExecutor(2))
    assert cases.count_finished_rows(campaign.store.location) == 40


def test_failed_fit_lets_pending_simulations_finish(campaign, monkeypatch, caplog):
    fit_round = campaign.fit_round

    def fail_after_design(step, *arguments):
        if step.training_row_count:
            raise RunError("the learner failed: signal 9")
        return fit_round(step, *arguments)

    monkeypatch.setattr(campaign, "fit_round", fail_after_design)
    executor = GatedExecutor(2, lambda row: row >= 16 and "4 pending simulations" not in caplog.text)
    with pytest.raises(RunError, match="signal 9"):
        run_driver(campaign, executor)
    assert cases.count_finished_rows(campaign.store.location) == campaign.manifest.rows == 20


def make_fatal_request(path, death_count):
    """Return a request that logs each attempt as a line of `path`, and kills its learner in the first `death_count`."""
    script = f"echo >> {path}; [ $(wc -l < {path}) -gt {death_count} ] || kill -9 $PPID; echo result"
    return SimpleNamespace(compute_result=partial(subprocess.getoutput, script))


def test_dead_learner_is_restarted_up_to_limit(tmp_path):
    with contextlib.closing(LearnerProcess(1, 0)) as learner:
        assert learner.run_request(make_fatal_request(tmp_path / "once", 1)) == "result"
        with pytest.raises(RunError, match="possibly out of memory"):
            learner.run_request(make_fatal_request(tmp_path / "always", 100))
    assert [len((tmp_path / name).read_text()) for name in ("once", "always")] == [2, MAX_ATTEMPTS]


def test_schedule_is_replaced_only_for_twice_its_workers(campaign):
    campaign.ensure_schedule(2)
    schedule = campaign.manifest.schedule
    for worker_count in (1, 3):
        campaign.ensure_schedule(worker_count)
        assert campaign.manifest.schedule == schedule

    executor = GatedExecutor(2, lambda row: setattr(executor, "error", RunError("trial ends")) or row > 1)
    with pytest.raises(RunError, match="trial ends"):
        run_driver(campaign, executor)
    run_driver(campaign, GatedExecutor(16))
    assert campaign.manifest.schedule["workers"] == 16
    steps = [(entry["uses"], entry["size"]) for entry in campaign.manifest.rounds[1:]]
    assert steps == plan_steps(20, 2, 20, 16, 2) != schedule["steps"][1:]
    campaign.ensure_schedule(64)
    assert campaign.manifest.schedule["workers"] == 16
