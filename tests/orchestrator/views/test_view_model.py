"""The view model of a store that is changing."""

import dataclasses
import json
import re
import sys
import time

import numpy as np
import pytest

from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.state import poller
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.layout import HEARTBEAT
from lensloop.storage.lease import STALE_SECONDS
from lensloop.storage.reader import Store
from tests.support.cases import ROOT, wait_until
from tests.support.store_builder import StoreBuilder


def get_failure_message(row):
    return f"step {row} diverged" if row % 7 == 0 else "killed by signal 9" if row % 11 == 0 else ""


def assert_poll_matches_fresh_read(view):
    view.poll()
    fresh = RunViewModel(Store(view.location))
    for name, column in fresh.poller._columns.items():
        np.testing.assert_array_equal(view.poller._columns[name], column)
    assert (view.fits, view.poller.list_failure_groups()) == (fresh.fits, fresh.poller.list_failure_groups())


def test_incremental_polls_match_fresh_read(tmp_path, monkeypatch):
    with StoreBuilder(tmp_path / "store", budget=5000) as builder:
        view = RunViewModel(Store(builder.path))
        for size in (30, 2500, 2000):
            builder.add_round(size)
            for pending_count in (size // 2, 0):
                builder.finish_rows(pending_count, get_failure_message)
                assert_poll_matches_fresh_read(view)
        assert [len(group.rows) for group in view.poller.list_failure_groups()] == [648, 353]
        # As `resume --retry-failed` does.
        monkeypatch.setattr(poller, "RESCAN_SECONDS", 0)
        builder.writer.reset_rows(np.arange(0, 4530, 7))
        assert_poll_matches_fresh_read(view)
        assert view.stats.failed_count == 353


def test_rows_are_classified_and_remaining_time_is_estimated(tmp_path):
    with StoreBuilder(tmp_path / "store", budget=200) as builder:
        builder.run_batches([40], seconds=0).add_round(40)
        builder.finish_rows(20, get_failure_message, seconds=0)
        builder.mark_running(4)
        view = RunViewModel(Store(builder.path))
        wait_until(lambda: view.poll() or view.stats.busy_count)
        rows = view.classify_rows(view.latest_round)
        assert [len(rows[kind]) for kind in ("finished", "failed", "running", "proposed")] == [55, 5, 4, 16]
        assert text.format_progress(view) == "60 of 200"
        # The rate includes the wait for the first fit, which the remaining time does not repeat.
        assert 0 < view.stats.remaining_seconds * view.stats.rate <= 140
        assert view.classify_rows(0)["proposed"].tolist() == [*range(40)]
        # The error is 3/√simulations, so it reaches 0.3 at 100.
        assert re.match(r"needs about [34]\d more", text.format_convergence_forecast(view, 1, as_remainder=True))


def test_stale_remote_heartbeat_means_interrupted(tmp_path):
    with StoreBuilder(tmp_path / "store") as builder:
        builder.add_round(40)
    view, file = RunViewModel(Store(builder.path)), builder.path / HEARTBEAT
    heartbeat = json.loads(file.read_text()) | {"state": "running", "machine": "another", "running": [[0, "node:1", 0]]}
    for age, state, busy_count in ((0, "running", 1), (STALE_SECONDS + 1, "interrupted", 0)):
        file.write_text(json.dumps(heartbeat | {"time": time.time() - age}))
        view.poll()
        assert (view.state, view.stats.busy_count) == (state, busy_count)
    assert text.format_resume_hint(view).endswith(f"lensloop resume {builder.path}")


def test_fits_for_previous_observation_are_excluded(tmp_path):
    with StoreBuilder(tmp_path / "store") as builder:
        builder.run_batches([40, 40])
        view = RunViewModel(Store(builder.path))
        assert list(view.fits) == [1]
        builder.writer.add_config(
            *encode_config_record(dataclasses.replace(builder.inputs, observed=2 * builder.inputs.observed))
        )
        view.poll()
        assert list(view.fits) == []
        builder.add_round(0)
        view.poll()
        assert list(view.fits) == [2]


def test_temporary_read_error_is_reported_and_cleared(tmp_path):
    with StoreBuilder(tmp_path / "store") as builder:
        builder.run_batches([40, 40])
    view = RunViewModel(Store(builder.path))
    moved = builder.path.rename(tmp_path / "moved")
    view.poll()
    assert "holds no store" in view.read_error
    assert view.stats.done_count == 80
    moved.rename(builder.path)
    view.poll()
    assert not view.read_error


def test_views_are_read_only_and_import_neither_jax_nor_ray(two_parameter_store, tmp_path, shell):
    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in two_parameter_store.rglob("*")}

    before = list_modification_times()
    script = "import lensloop, sys; lensloop.monitor(sys.argv[1]); lensloop.report(*sys.argv[1:]); print(*sys.modules)"
    loaded = shell.execute(sys.executable, "-c", script, two_parameter_store, tmp_path / "report.html").stdout.split()
    assert "matplotlib" in loaded
    assert not {"jax", "ray"} & {*loaded}
    assert list_modification_times() == before


def test_views_read_s3_store(s3, tmp_path):
    script = f"""
import sys, pathlib, lensloop
sys.path.insert(0, {str(ROOT)!r})
from tests.support.store_builder import StoreBuilder
with StoreBuilder(pathlib.Path({str(tmp_path)!r}, "run"), location="s3://runs/views") as builder:
    builder.run_batches([200]).add_round(0)
lensloop.monitor("s3://runs/views")
lensloop.report("s3://runs/views", {str(tmp_path / "report.html")!r})
"""
    assert "Finished" in s3.execute(sys.executable, "-c", script).stdout
    assert "200 of 200" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("command", [["monitor"], ["monitor", "--web"], ["report", "--out", "report.html"]])
def test_views_reject_invalid_store(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "foreign"):
        (tmp_path / name).mkdir()
    (tmp_path / "foreign" / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    for name, cause in (("missing", "holds no store"), ("empty", "holds no store"), ("foreign", "not a lensloop")):
        code, out, err = cli(command[0], name, *command[1:])
        assert (code, out, err.count("\n")) == (2, "", 1)
        assert name in err and cause in err
    assert not (tmp_path / "report.html").exists()
