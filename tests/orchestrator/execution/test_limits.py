"""Limits on local workers and on retries."""

import math

import pytest

from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution import limits
from lensloop.orchestrator.execution.cgroups import CgroupLimits, read_cgroup_limits
from lensloop.orchestrator.execution.work_directory import WorkDirectory
from tests.support import cases

V2_FILES = {"job/cpu.max": "250000 100000", "job/memory.max": "3000", "job/step/cpu.max": "max 100000"}
V1_FILES = {
    "cpu,cpuacct/cpu.cfs_quota_us": "250000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/job/memory.limit_in_bytes": "3000",
    "memory/memory.limit_in_bytes": "9223372036854771712",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", V2_FILES, (2.5, 3000)),
        ("0::/other", V2_FILES, (math.inf, math.inf)),
        ("4:cpu,cpuacct:/docker/a\n3:memory:/job\n1:name=systemd:/", V1_FILES, (2.5, 3000)),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (math.inf, math.inf)),
    ],
)
def test_cgroup_limits_include_ancestors(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cgroup_limits(tmp_path / "membership", tmp_path) == expected


@pytest.mark.parametrize(("cpus", "memory_bytes", "expected"), [(3, math.inf, 3), (math.inf, 5e7, 5)])
def test_local_worker_count_respects_cgroup(tmp_path, monkeypatch, cpus, memory_bytes, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(limits, "read_cgroup_limits", lambda: CgroupLimits(cpus, memory_bytes))
    spec = load_config(cases.write_case(tmp_path, keys="memory_gb = 0.01")).simulator_spec
    assert limits.count_local_workers(spec) == expected


def test_row_is_retried_while_checkpoint_advances_and_then_twice(tmp_path):
    work, state, decisions = WorkDirectory(tmp_path), limits.RetryState(), []
    work.get_checkpoint_directory(0).mkdir(parents=True)
    for step in (1, 2, 2, 2, 3, 3, 3, 3):
        (work.get_checkpoint_directory(0) / "state").write_bytes(bytes(2**19) + bytes([step]))
        state.record_interruption(work.compute_checkpoint_digest(0))
        decisions.append(state.may_retry)
    assert decisions == [True] * 7 + [False]
