"""Mutual exclusion and fencing of drivers, on a local file system and on S3."""

import contextlib
import errno
import fcntl
import random
import signal
import sys

import numpy as np
import pytest

from lensloop.storage import lease
from lensloop.storage.errors import LeaseLostError, StoreError
from lensloop.storage.reader import Store
from lensloop.storage.writer import Writer
from tests.support import cases
from tests.support.faults import trials
from tests.support.faults.trials import WRITER_COMMAND, count_verified_rows


@pytest.fixture(params=["disk", "s3"])
def store_location(request, tmp_path):
    """A shell, and a store's location as it sees it."""
    if request.param == "disk":
        return cases.Shell(), tmp_path / "run.zarr"
    return request.getfixturevalue("s3"), f"s3://runs/{tmp_path.name}"


def test_sigkill_preserves_committed_rows(store_location):
    assert trials.run_writer_kill_trial(*store_location, 3, random.Random(1)) >= 9


def test_second_driver_is_rejected(store_location):
    shell, location = store_location
    with cases.kill_on_exit(shell.spawn(*WRITER_COMMAND, location, 10_000)) as first:
        first.stdout.readline()
        assert (
            f"in use by another driver (process {first.pid}"
            in shell.execute(*WRITER_COMMAND, location, 1, code=1).stderr
        )
        assert first.poll() is None


def test_suspended_driver_is_fenced_on_s3(s3):
    location = "s3://runs/sleeper"
    with cases.kill_on_exit(s3.spawn(*WRITER_COMMAND, location, 10_000)) as old:
        old.stdout.readline()
        old.send_signal(signal.SIGSTOP)
        total = int(s3.execute(*WRITER_COMMAND, location, 60).stdout.split()[-1])
        before = s3.read_contents(location)
        old.send_signal(signal.SIGCONT)
        assert "another driver has taken over" in old.communicate(timeout=60)[1]
    assert s3.read_contents(location) == before
    assert count_verified_rows(s3, location) == total >= 60


_STALE_WRITE_SCRIPT = """
from lensloop.storage.backends import open_backend
old, new = open_backend("s3://runs/caught"), open_backend("s3://runs/caught")
assert old.claim_lease(b"old", None)
old.write_file("known", b"first")
assert not new.claim_lease(b"new", None) and new.claim_lease(b"new", b"old")
new.write_file("known", b"second")
new.write_file("unknown", b"second")
assert not old._write_if_unchanged("known", b"stale", old._etags["known"])
assert not old._write_if_unchanged("unknown", b"stale", None)
assert new.read_file("known") == new.read_file("unknown") == b"second"
"""


def test_in_flight_write_fails_after_takeover_on_s3(s3):
    s3.execute(sys.executable, "-c", _STALE_WRITE_SCRIPT)


def test_lease_fences_old_driver_without_flock(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "as on Lustre without flock")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    path = tmp_path / "run.zarr"
    with contextlib.closing(Writer.create(path, ["a"], 4, ({}, {}))) as old:
        with pytest.raises(StoreError, match="in use"):
            Writer.open(path)
        old.lease._released.set()  # Stops the heartbeat thread.
        old.lease._thread.join()
        monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.2)
        with contextlib.closing(Writer.open(path)), pytest.raises(LeaseLostError):
            old.add_round({}, {}, 0, np.ones((2, 1)), np.arange(2))
    assert Store(path).manifest.rounds == []


def test_stale_remote_heartbeat_reports_interrupted(tmp_path, monkeypatch):
    with contextlib.closing(Writer.create(tmp_path / "run.zarr", ["a"], 4, ({}, {}))):
        monkeypatch.setattr(lease, "_get_machine_id", lambda: "elsewhere")
        assert Store(tmp_path / "run.zarr").state() == "running"
        monkeypatch.setattr(lease, "STALE_SECONDS", 0)
        assert Store(tmp_path / "run.zarr").state() == "interrupted"
