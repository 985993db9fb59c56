"""The write lease of a store, and the heartbeat that renews it."""

import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from lensloop.storage.backends import StorageBackend
from lensloop.storage.errors import StoreError, WriteError
from lensloop.storage.layout import HEARTBEAT, LEASE

HEARTBEAT_INTERVAL_SECONDS = 1.0
STALE_SECONDS = 8.0
"""Readers report a driver as interrupted once its heartbeat is this old."""
LEASE_TIMEOUT_SECONDS = 10.0
"""A driver on another machine is replaced once its heartbeat is observed to be unchanged for this long."""


def read_heartbeat(backend: StorageBackend) -> dict[str, Any]:
    """Return the last heartbeat in `backend`, with the key `alive` added; only that key if there is none."""
    heartbeat = _parse_holder(backend.read_file(HEARTBEAT))
    is_fresh = heartbeat.get("state") == "running" and time.time() - heartbeat["time"] < STALE_SECONDS
    return heartbeat | {"alive": is_fresh and not _is_holder_dead(heartbeat)}


class Lease:
    """The exclusive right to write to `backend`. The constructor acquires it, or raises `StoreError`."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._holder = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "machine": _get_machine_id(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }
        self.activity: dict[str, Any] = {}
        """Extra keys of the next heartbeat. Assign a new dict, since another thread reads it."""
        self.failure: Exception | None = None
        """The error that stopped the heartbeat thread, if any."""
        self.previous_state = ("interrupted", "")
        """The state and message of the previous driver's last heartbeat."""
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
        try:
            self._acquire_lease()
            self._write_heartbeat("running")
        except BaseException:
            backend.close()
            raise

    def start_heartbeat(self) -> None:
        """Start the thread that renews the lease until `release`."""
        self._thread.start()

    def release(self, state: str, message: str = "") -> None:
        """Stop the heartbeat thread, record the run's final `state` and `message`, and close the backend."""
        self._released.set()
        self._backend.retry_policy.should_retry = lambda _: False
        if self._thread.is_alive():
            self._thread.join()
        self.activity = {}
        try:
            self._write_heartbeat(state, message)
        except WriteError, StoreError:
            pass  # With a full disk or a lost lease, readers see the heartbeat go stale instead.
        finally:
            self._backend.close()

    def _acquire_lease(self) -> None:
        try:
            is_locked = self._backend.acquire_lock()
        except BlockingIOError:
            raise self._make_in_use_error() from None
        lease = self._backend.read_file(LEASE)
        holder, heartbeat = _parse_holder(lease), self._backend.read_file(HEARTBEAT)
        has_released = (
            _parse_holder(heartbeat).get("token") == holder.get("token")
            and _parse_holder(heartbeat).get("state") != "running"
        )
        if has_released and holder:
            self.previous_state = (_parse_holder(heartbeat)["state"], _parse_holder(heartbeat)["message"])
        has_lost_lock = is_locked and holder.get("machine") == self._holder["machine"]
        if holder and not (has_released or has_lost_lock or _is_holder_dead(holder)):
            # Polling for a change needs no clock synchronisation between machines.
            deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS / 4)
                if (latest := self._backend.read_file(HEARTBEAT)) != heartbeat:
                    if _parse_holder(latest).get("state") == "running":
                        raise self._make_in_use_error()
                    break
        if not self._backend.claim_lease(json.dumps(self._holder).encode(), lease):
            raise self._make_in_use_error()

    def _make_in_use_error(self) -> StoreError:
        holder = _parse_holder(self._backend.read_file(LEASE))
        holder_text = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        return StoreError(f"{self._backend.location} is in use by another driver{holder_text}; stop it, or wait for it")

    def _write_heartbeat(self, state: str, message: str = "") -> None:
        heartbeat = self._holder | {"state": state, "message": message, "time": time.time()} | self.activity
        self._backend.write_file(HEARTBEAT, json.dumps(heartbeat).encode())

    def _run_heartbeat_loop(self) -> None:
        try:
            while not self._released.wait(HEARTBEAT_INTERVAL_SECONDS):
                self._write_heartbeat("running")
        except (WriteError, StoreError) as error:
            self.failure = error


def _parse_holder(data: bytes | None) -> dict[str, Any]:
    try:
        content = json.loads(data or b"{}")
    except ValueError:
        return {}
    return content if {"token", "host", "machine", "pid", "started"} <= content.keys() else {}


def _get_machine_id() -> str:
    """Return an identifier that two processes share only if they share a PID namespace and a boot."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if boot.exists() and namespace.exists():
        return f"{boot.read_text().strip()}/{namespace.stat().st_ino}"
    return f"{socket.gethostname()}/{psutil.boot_time()}"


def _is_holder_dead(holder: dict[str, Any]) -> bool:
    """Return whether the process of `holder` has exited; always False if it ran on another machine."""
    if holder["machine"] != _get_machine_id():
        return False
    try:
        # Where /proc hides other users' processes, only a signal can tell that they exist.
        os.kill(holder["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
