"""The count of busy workers and the remaining time, on stores with known timelines."""

import time

import numpy as np
import pytest

from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.throughput import measure_throughput
from lensloop.orchestrator.views.web.fragments import build_sections
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store
from tests.support.store_builder import StoreBuilder


@pytest.fixture
def builder(tmp_path):
    with StoreBuilder(tmp_path / "run.zarr", budget=100, workers=2) as builder:
        yield builder


def test_workers_stay_busy_when_heartbeat_lags_store(builder):
    builder.add_round(40)
    builder.finish_rows(20, lambda row: "diverged" * (row < 6))
    view = RunViewModel(Store(builder.path))
    view.poller.heartbeat |= {"workers": 2, "running": [[18, "node:1", time.time()], [19, "node:2", time.time()]]}
    view.stats = measure_throughput(view.poller)
    (status,) = build_sections(view, 0, view.resolve_pair(None))["status"]
    assert "<h3>Busy workers</h3><strong>2 of 2</strong><p></p>" in status.html
    assert "<h3>Failed simulations</h3><strong>6</strong>" in status.html

    heartbeat = view.poller.heartbeat
    builder.finish_rows()
    view.poll()
    view.poller.heartbeat = heartbeat
    assert measure_throughput(view.poller).busy_count == 0


def test_remaining_time_ignores_first_fit_and_counts_later_ones(builder):
    def run_batch(start):
        """Add 20 simulations of 2 s on two workers, from `start` seconds."""
        builder.add_round(20)
        rows, starts = range(builder.writer.manifest.rows)[-20:], start + 2.0 * (np.arange(20) // 2)
        timeline = zip(rows, starts.tolist(), strict=True)
        builder.writer.commit_results([Outcome(row, builder.mean[None], 1, at, at + 2) for row, at in timeline])

    def measure_at(now):
        poller = RunViewModel(Store(builder.path)).poller
        poller.poll_time, poller.heartbeat["started"] = now, 0
        return measure_throughput(poller)

    run_batch(0)
    assert [measure_at(now).remaining_seconds for now in (21, 100, 320)] == pytest.approx([80] * 3, abs=1)
    # The plain throughput includes the 300 s of the first fit.
    assert 80 / measure_at(320).rate > 1200
    run_batch(320)
    assert measure_at(340).remaining_seconds == pytest.approx(60, abs=1)
    run_batch(345)
    builder.writer.update_manifest(schedule={"steps": [(60, 20), (80, 20), (100, 0)]})
    assert measure_at(365).remaining_seconds == pytest.approx(40 + 2 * 5, abs=1)
