"""Drive a run in this process: the stub learner, and one real `Worker` in place of Ray's."""

import contextlib
import math
import runpy
from pathlib import Path

import pytest

import lensloop
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.driver import event_loop
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.execution.learner import LearnerProcess
from lensloop.orchestrator.execution.processes.worker import Worker
from lensloop.orchestrator.execution.protocol import ExecutorActivity


@pytest.fixture
def local_learner(monkeypatch):
    """Run the stub learner's rounds, and the real first design, in this process."""
    stub = runpy.run_path(str(Path(__file__).with_name("stub_learner") / "stub_rounds.py"))
    monkeypatch.setattr("lensloop.learners.round.learn_round", stub["learn_round"])
    monkeypatch.setattr(LearnerProcess, "run_request", lambda _, request: request.compute_result())
    monkeypatch.setattr(event_loop, "COMMIT_INTERVAL_SECONDS", 0)


class SerialExecutor:
    """An executor, and its own backend, that runs all queued requests on collection."""

    is_remote, planned_worker_count, activity, error, started_count = False, 1, ExecutorActivity(), None, 0

    def start_executor(self, spec, durations, notify):
        self.worker, self.queue, self.notify = Worker(spec), [], notify
        return self

    def submit_requests(self, requests, future_row_count):
        self.queue += requests
        self.notify()

    def collect_outcomes(self):
        requests, self.queue = self.queue, []
        report = self.worker.run_simulations(requests, math.inf, math.inf)
        assert not report.load_error, report.load_error
        return report.finished

    def stop_dispatch(self):
        self.queue = []

    def close(self, timeout):
        self.worker.close()

    def _ignore_call(self, *arguments):
        pass

    set_start_limit = acknowledge_rows = release_workers = _ignore_call


def run_locally(config, store):
    """Run `config` to completion in `store`, or resume that store, and return its `Run`."""
    campaign = Campaign.open(store) if Path(store).exists() else Campaign.create(store, load_config(config))
    with contextlib.closing(campaign):
        event_loop.Driver(campaign, SerialExecutor(), ProgressDisplay(quiet=True)).run_campaign()
    return lensloop.open(store)
