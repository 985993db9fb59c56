"""Backends under transient and persistent errors. No test here opens a connection: obstore's client is a mock."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from obstore.exceptions import GenericError, PreconditionError

from lensloop.storage import lease
from lensloop.storage.backends import retries, s3
from lensloop.storage.backends.retries import MIN_ATTEMPTS
from lensloop.storage.backends.s3 import S3Backend
from lensloop.storage.errors import LeaseLostError, StoreError, WriteError
from lensloop.storage.reader import Store
from lensloop.storage.writer import Writer, has_store
from tests.support import cases

STATUS_PREFIX = "Server returned non-2xx status code: "
RESET = GenericError("HTTP error: error sending request")
REQUEST_TIMEOUT = GenericError(f"{STATUS_PREFIX}400 Bad Request: <?xml?>\n<Error><Code>RequestTimeout</Code>")
SLOW_DOWN = GenericError(f"{STATUS_PREFIX}503 Service Unavailable: <?xml?>\n<Error><Code>SlowDown</Code>")
EXPIRED_TOKEN = GenericError(f"{STATUS_PREFIX}400 Bad Request: <?xml?>\n<Error><Code>ExpiredToken</Code>")


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 1e-4)
    monkeypatch.setattr(retries, "MAX_BACKOFF_SECONDS", 1e-3)


@pytest.fixture
def create_client(monkeypatch):
    """Replace `S3Store.from_url`, and leave no AWS variable in the environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with mock.patch("obstore.store.S3Store") as store_class:
        yield store_class.from_url


@pytest.fixture
def client(create_client, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    create_client.return_value.get.return_value = make_response(b"lease")
    return create_client.return_value


def make_response(*bodies):
    return SimpleNamespace(meta={"e_tag": "1"}, bytes=mock.Mock(side_effect=bodies * 100))


def open_leased_bucket(client):
    backend = S3Backend("s3://runs/run", long_retries=True)
    assert backend.claim_lease(b"lease", None)  # As if the response to an earlier attempt had been lost.
    client.put.assert_not_called()
    return backend


def test_interrupted_body_is_requested_again_up_to_limit(client):
    backend, error = S3Backend("s3://runs/run", long_retries=False), GenericError("response body error")
    client.get.return_value = make_response(*[error] * (MIN_ATTEMPTS - 1), b"content")
    assert backend.read_file("zarr.json") == b"content"
    client.get.return_value = make_response(*[error] * MIN_ATTEMPTS, b"content")
    with pytest.raises(StoreError, match="response body error"):
        backend.read_file("zarr.json")


def test_conditional_put_is_retried_and_stays_conditional(client, monkeypatch):
    monkeypatch.setattr(retries, "PERSISTENT_ERROR_SECONDS", 0)
    backend = open_leased_bucket(client)
    client.put.side_effect = [*[RESET, REQUEST_TIMEOUT, SLOW_DOWN] * 3, PreconditionError(), {"e_tag": "2"}]
    backend.write_file("key", b"data")
    assert [call.kwargs["mode"] for call in client.put.call_args_list] == ["create"] * 10 + [{"e_tag": "1"}]

    client.put.side_effect = [*[EXPIRED_TOKEN] * MIN_ATTEMPTS, {"e_tag": "3"}]
    with pytest.raises(WriteError, match="400 Bad Request"):
        backend.write_file("key", b"data")


def test_s3_retries_end_at_takeover(client):
    backend = open_leased_bucket(client)
    client.put.side_effect, client.get.return_value = RESET, make_response(*[b"lease"] * 6, b"successor")
    with pytest.raises(LeaseLostError):
        backend.write_file("key", b"data")
    assert client.put.call_count == 6


def test_request_timeout_is_within_lease_and_grows_with_upload(client, create_client):
    backend, timeouts = open_leased_bucket(client), []
    for size in (100, 2**24):
        backend.write_file("key", bytes(size))
        timeouts.append(create_client.call_args.kwargs["client_options"]["read_timeout"].total_seconds())
    assert 3 * timeouts[0] + lease.HEARTBEAT_INTERVAL_SECONDS < lease.STALE_SECONDS
    assert timeouts[1] >= 2**24 / s3.UPLOAD_BYTES_PER_SECOND


def test_missing_bucket_is_named(client):
    client.get.side_effect = FileNotFoundError(f"{STATUS_PREFIX}404 Not Found: <Error><Code>NoSuchKey</Code>")
    assert not has_store("s3://rnus/run")
    client.get.side_effect = FileNotFoundError(f"{STATUS_PREFIX}404 Not Found: <Error><Code>NoSuchBucket</Code>")
    with pytest.raises(StoreError, match="the bucket 'rnus' does not exist"):
        Store("s3://rnus/run")


@pytest.mark.parametrize(
    ("name", "partner"),
    [
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ],
)
def test_incomplete_credentials_never_reach_obstore(create_client, monkeypatch, name, partner):
    create_client.return_value.get.return_value = make_response(b"content")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "false")
    with pytest.raises(StoreError, match="no S3 credentials"):
        has_store("s3://runs/run")
    monkeypatch.setenv(name, "value")
    with pytest.raises(StoreError, match=f"{name} is set without {partner}"):
        has_store("s3://runs/run")
    create_client.assert_not_called()
    monkeypatch.setenv(partner, "value")
    assert has_store("s3://runs/run")


def make_failing_function(function, error_number, failure_count):
    """Return `function`, except that its first `failure_count` calls raise `OSError` with `error_number`."""
    failures = iter(range(failure_count))

    def call_or_fail(*arguments):
        if next(failures, None) is not None:
            raise OSError(error_number, os.strerror(error_number))
        return function(*arguments)

    return call_or_fail


@pytest.fixture
def writer(tmp_path):
    with contextlib.closing(Writer.create(tmp_path / "run.zarr", ["a"], 4, ({}, {}))) as writer:
        yield writer


def test_store_opens_where_flock_returns_524(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(None, 524, 2))
    Writer.create(tmp_path / "run.zarr", ["a"], 4, ({}, {})).close()
    with contextlib.closing(Writer.open(tmp_path / "run.zarr")) as writer:
        assert writer.state() == "running"


def test_stale_file_handle_is_retried_by_reader_and_writer(writer, monkeypatch):
    monkeypatch.setattr(os, "fsync", make_failing_function(os.fsync, errno.ESTALE, 2))
    writer.update_manifest(finished="budget")
    monkeypatch.setattr(Path, "read_bytes", make_failing_function(Path.read_bytes, errno.ESTALE, 2))
    assert Store(writer.location).manifest.finished == "budget"


def test_full_disk_is_retried_only_while_policy_allows(writer, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(WriteError, match="free some space"):
        patch.setattr(os, "fsync", make_failing_function(os.fsync, errno.ENOSPC, 100))
        writer.update_manifest(finished="budget")
    writer.backend.retry_policy.should_retry = lambda _: True
    monkeypatch.setattr(os, "fsync", make_failing_function(os.fsync, errno.ENOSPC, 100))
    writer.update_manifest(finished="budget")
    assert Store(writer.location).manifest.finished == "budget"


def test_heartbeat_is_retried_until_takeover(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(None, errno.ENOSYS, 2))
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.1)
    with contextlib.closing(Writer.create(tmp_path / "run.zarr", ["a"], 4, ({}, {}))) as old:
        should_retry = old.backend.retry_policy.should_retry = mock.Mock(return_value=True)
        staging_directory, replace_path = next((tmp_path / "run.zarr/driver").glob("writing-*")), Path.replace

        def replace_unless_old(path, target):
            if path.parent == staging_directory:
                raise OSError(errno.EIO, "Input/output error")
            return replace_path(path, target)

        monkeypatch.setattr(Path, "replace", replace_unless_old)
        cases.wait_until(lambda: should_retry.call_count > 10)
        assert old.lease.failure is None
        with contextlib.closing(Writer.open(tmp_path / "run.zarr")):
            assert isinstance(cases.wait_until(lambda: old.lease.failure), LeaseLostError)
