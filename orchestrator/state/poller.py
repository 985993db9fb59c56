"""An in-memory copy of a store's rows and heartbeat, updated incrementally."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lensloop.orchestrator.state.failures import FailureGroup, FailureIndex
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.layout import COLUMN_ROWS, Status
from lensloop.storage.reader import Store

RESCAN_SECONDS = 20.0
"""The interval at which finished rows are read again, since `resume --retry-failed` resets some to pending."""
_RESULT_COLUMNS = ("started", "finished", "worker", "message")


class RunningSimulation(NamedTuple):
    row: int
    worker: str
    start_time: float
    """Unix time, in seconds."""


class StorePoller:
    """Follows a store. Parameter points and simulators' text are available only through methods that apply blinding."""

    def __init__(self, store: Store) -> None:
        """Read `store` for the first time."""
        self.store, self.reader = store, RunReader(store)
        self._driver_id: tuple[float, str | None] | None = None
        self.poll()

    def poll(self) -> None:
        """Read what has changed since the last call."""
        store = self.store
        self.heartbeat = store.heartbeat()
        store.refresh()
        self.state, self.poll_time = store.state(self.heartbeat), time.time()
        reader = RunReader(store, self.reader)
        reader.load_records()
        self.reader = reader
        if (driver_id := (reader.manifest.created, self.heartbeat.get("token"))) != self._driver_id:
            self._clear_rows()
            self._driver_id = driver_id
        self._append_rows()
        self._update_results()

    @property
    def status(self) -> np.ndarray:
        """(row,): each row's `Status`."""
        return self._columns["status"]

    @property
    def start_times(self) -> np.ndarray:
        """(row,): Unix time in seconds; NaN if unknown."""
        return self._columns["started"]

    @property
    def end_times(self) -> np.ndarray:
        """(row,): Unix time in seconds; NaN if unknown."""
        return self._columns["finished"]

    @property
    def worker_names(self) -> np.ndarray:
        """(row,): the worker that simulated each row."""
        return self._columns["worker"]

    @property
    def is_timed(self) -> np.ndarray:
        """(row,): whether this run's workers simulated the row, at a known time."""
        mask = (self.status != Status.PENDING) & np.isfinite(self.end_times - self.start_times)
        for entry in self.reader.manifest.imports:
            mask[entry["start"] : entry["start"] + entry["size"]] = False
        return mask

    @property
    def running(self) -> list[RunningSimulation]:
        """The simulations that a live driver reports, except those that the store shows as finished."""
        reported = map(RunningSimulation._make, self.heartbeat.get("running", ()) if self.heartbeat["alive"] else ())
        return [entry for entry in reported if entry.row < len(self.status) and not self.status[entry.row]]

    @property
    def run_error(self) -> str:
        """The first line of the error that ended the run; empty unless its state is `failed`."""
        message = self.heartbeat.get("message", "") if self.state == "failed" else ""
        return self.reader.redact_text(message.partition("\n")[0])

    def get_theta(self, rows: np.ndarray | Sequence[int]) -> np.ndarray:
        """Return the parameter points of `rows`, (row, parameter). Raises `InputError` if the store is blind."""
        self.reader.require_unblinded()
        return self._columns["theta"][np.asarray(rows, int)]

    def get_message(self, row: int) -> str:
        """Return the error message of `row`; empty unless it failed."""
        return self.reader.redact_text(self._columns["message"][row])

    def get_output(self, row: int) -> str:
        """Return the end of what the failed simulation in `row` printed."""
        if (key := (row, self.reader.is_blind)) not in self._outputs:
            self._outputs[key] = self.reader.read_output(row)
        return self._outputs[key]

    def list_failure_groups(self) -> list[FailureGroup]:
        """Return the groups of failed rows, largest first."""
        return self._failures.list_groups(self.get_message)

    def _clear_rows(self) -> None:
        self._columns = _make_pending_columns(np.empty((0, len(self.reader.manifest.parameters))))
        self._failures = FailureIndex()
        self._outputs: dict[tuple[int, bool], str] = {}
        self._last_scan_time = -np.inf

    def _append_rows(self) -> None:
        if len(self.status) < self.reader.manifest.rows:
            added = _make_pending_columns(self.store.column("theta", len(self.status)))
            self._columns = {name: np.concatenate([old, added[name]]) for name, old in self._columns.items()}

    def _update_results(self) -> None:
        status = self.status.copy()
        is_rescan = time.monotonic() - self._last_scan_time > RESCAN_SECONDS
        for start, stop in _find_read_ranges(np.flatnonzero((status == Status.PENDING) | is_rescan)):
            status[start:stop] = self.store.column("status", start, stop)
        changed = np.flatnonzero(status != self.status)
        if self.status[changed].any():
            self._clear_rows()
            self._append_rows()
            changed = np.flatnonzero(status)
        failed = changed[status[changed] == Status.FAILED]
        for start, stop in _find_read_ranges(changed):
            for name in _RESULT_COLUMNS:
                if name != "message" or ((start <= failed) & (failed < stop)).any():
                    self._columns[name][start:stop] = self.store.column(name, start, stop)
        # The status is assigned last, so that the next poll repeats a read that raised.
        self._columns["status"] = status
        if is_rescan:
            self._last_scan_time = time.monotonic()
        self._failures.add_rows(failed.tolist(), self._columns["message"][failed])


def _make_pending_columns(theta: np.ndarray) -> dict[str, np.ndarray]:
    times = {name: np.full(len(theta), np.nan) for name in ("started", "finished")}
    strings = {name: np.full(len(theta), "", np.dtypes.StringDType()) for name in ("worker", "message")}
    return {"theta": theta, "status": np.zeros(len(theta), np.int8)} | times | strings


def _find_read_ranges(rows: np.ndarray) -> list[tuple[int, int]]:
    """Return (start, stop) ranges that cover the sorted `rows` and skip each chunk that contains none of them."""
    groups = np.split(rows, np.flatnonzero(np.diff(rows // COLUMN_ROWS) > 1) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if group.size]
