"""The driver on an executor that is not Ray's, and whose results outlive the driver as those of batch jobs do."""

import contextlib
import math

import numpy as np
import pytest

from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.driver.event_loop import Driver
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.execution.protocol import ExecutorActivity
from lensloop.storage.outcome import Outcome
from tests.support import cases


class SpoolExecutor:
    """Its own backend. It simulates on collection, and keeps each result in `spool` until that is acknowledged."""

    is_remote, planned_worker_count, activity, error = False, 2, ExecutorActivity(), None

    def __init__(self):
        self.spool, self.simulated_rows = {}, []

    def start_executor(self, spec, durations, notify):
        self.queue, self.started_count, self.start_limit, self.notify = [], 0, 0, notify
        return self

    def submit_requests(self, requests, future_row_count):
        self.queue += requests
        self.notify()

    def set_start_limit(self, limit):
        self.start_limit = limit

    def collect_outcomes(self):
        outcomes = []
        while self.queue and self.started_count < self.start_limit:
            request = self.queue.pop(0)
            if request.row not in self.spool:
                self.simulated_rows.append(request.row)
                self.spool[request.row] = Outcome(request.row, np.random.default_rng(request.seed).random((1, 3)))
            self.started_count += 1
            outcomes.append(self.spool[request.row])
        return outcomes

    def acknowledge_rows(self, rows):
        for row in rows:
            del self.spool[row]

    def stop_dispatch(self):
        self.start_limit = 0

    def release_workers(self):
        assert not self.queue

    def close(self, timeout):
        assert math.isfinite(timeout)


def test_uncommitted_results_are_adopted_by_next_driver(tmp_path, stub_learner):
    def fail_commit(outcomes):
        if outcomes:
            raise OSError("disk failure")

    executor, store = SpoolExecutor(), tmp_path / "run.zarr"
    with contextlib.closing(Campaign.create(store, load_config(cases.write_case(tmp_path, budget=24)))) as campaign:
        campaign.commit_outcomes = fail_commit
        with pytest.raises(OSError, match="disk failure"):
            Driver(campaign, executor, ProgressDisplay(quiet=True)).run_campaign()
    assert list(executor.spool) == [0, 1]

    with contextlib.closing(Campaign.open(store)) as campaign:
        Driver(campaign, executor, ProgressDisplay(quiet=True)).run_campaign()
    assert (executor.simulated_rows, executor.spool) == (list(range(24)), {})
    assert cases.count_finished_rows(store) == 24
