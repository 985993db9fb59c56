"""Jobs and node-hours in `status` and the monitors."""

import dataclasses

import pytest

from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.formatting.status_text import format_status_lines
from lensloop.orchestrator.state.status import read_status
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.reader import Store
from tests.support import cases
from tests.support.store_builder import StoreBuilder


def test_monitors_show_jobs_and_node_hours(tmp_path):
    with StoreBuilder(tmp_path / "run.zarr", budget=100) as builder:
        store = Store(builder.path)
        assert read_status(store)["jobs"] is None
        tables = builder.inputs.config.model_dump()
        tables["simulator"]["slurm"] = {"time": "1:00:00", "nodes": 4}
        builder.writer.add_config(
            *encode_config_record(dataclasses.replace(builder.inputs, config=parse_config(tables)))
        )
        builder.add_round(20)
        assert read_status(store)["jobs"]["node_hours_needed"] is None
        builder.finish_rows(pending_count=10, seconds=1800)
        builder.mark_running(2)
        builder.writer.lease.activity = builder.writer.lease.activity | {"jobs": [3, 10.0]}
        cases.wait_until(lambda: "jobs" in store.heartbeat(), 30)
        status, view = read_status(store), RunViewModel(store)
    expected = {"queued": 3, "running": 2, "node_hours_spent": 10 * 2 + 10, "node_hours_needed": 90 * 2 - 10}
    assert status["jobs"] == view.stats.jobs == pytest.approx(expected)
    details = ["2 running, 3 queued", "30 node-hours spent, about 170 more needed"]
    assert f"Slurm: {'; '.join(details)}." in format_status_lines(status)
    assert text.list_throughput_details(view)[:2] == details
    assert text.list_job_tiles(view)[0] == ("Running jobs", "2", "3 queued")
    assert read_status(store)["jobs"]["queued"] is None
