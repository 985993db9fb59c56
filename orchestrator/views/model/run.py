"""The view model of a run: its state, and each round's results."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from lensloop.learners.checks.verdict import CONVERGENCE_THRESHOLD_SIGMA
from lensloop.orchestrator.errors import InputError, format_suggestion
from lensloop.orchestrator.state.forecast import FitHistory, Forecast, forecast_convergence, get_fit_history
from lensloop.orchestrator.state.poller import StorePoller
from lensloop.orchestrator.state.reader import Diagnostics, RunReader
from lensloop.orchestrator.state.verdict import compute_verdict
from lensloop.orchestrator.views.model.overlays import ChainSources, read_overlays
from lensloop.orchestrator.views.model.parameters import Pair, ParameterViewModel
from lensloop.orchestrator.views.model.throughput import measure_throughput
from lensloop.storage.errors import StoreError
from lensloop.storage.layout import Status
from lensloop.storage.reader import Store

if TYPE_CHECKING:
    from lensloop.orchestrator.interpret.overlay import ChainSamples


class RunViewModel:
    """What every view shows of a run, as of the last poll. It is not thread-safe."""

    def __init__(self, store: Store, *, is_snapshot: bool = False) -> None:
        """Read `store` for the first time. `is_snapshot` marks a view that is saved, and so is read at a later time."""
        self.poller, self.is_snapshot = StorePoller(store), is_snapshot
        self.location = store.location
        self.title = PurePath(store.location).name or store.location
        self.revision: tuple[float, int, int] | None = None
        """A cache key. It changes with the store's identity, its config and its blinding."""
        self.read_error = ""
        """The error of the last poll, if it failed. The other attributes then keep their values."""
        self._overlays: dict[str, ChainSamples] = {}
        self._update_attributes()

    @property
    def reader(self) -> RunReader:
        return self.poller.reader

    def poll(self) -> None:
        """Read what has changed in the store. A `StoreError` is recorded in `read_error`."""
        try:
            self.poller.poll()
            self._update_attributes()
            self.read_error = ""
        except StoreError as error:  # A network outage may be temporary.
            self.read_error = str(error)

    def _update_attributes(self) -> None:
        reader, manifest = self.reader, self.reader.manifest
        if self.revision != (revision := (manifest.created, manifest.configs, len(manifest.unblinded))):
            self.parameters = ParameterViewModel(self.poller, self._overlays)
            self.get_diagnostics = lru_cache(4)(self._read_diagnostics)
            self.revision = revision
        self.state, self.stats = self.poller.state, measure_throughput(self.poller)
        self.latest_round = max(reader.round_count - 1, 0)
        self.target_error = min(reader.config.tolerance or np.inf, CONVERGENCE_THRESHOLD_SIGMA)
        self.verdict = compute_verdict(reader, self.state, self.poller.status)
        self.fits = reader.get_current_fits()

    def _read_diagnostics(self, index: int) -> Diagnostics:
        return self.reader.read_diagnostics(index)

    def add_overlays(self, chains: ChainSources, burn_in: float | None = None) -> None:
        """Read `chains` to draw with the posterior. `burn_in` is the fraction to drop; by default it is detected."""
        self._overlays.update(read_overlays(chains, self.parameters.names, burn_in))

    def get_history(self, index: int) -> FitHistory:
        """Return the fitted rounds up to and including round `index`."""
        return get_fit_history(self.reader, index)

    def forecast_convergence(self, index: int) -> Forecast | None:
        """Forecast from the fitted rounds up to `index`. Returns None if that round has reached the target."""
        return forecast_convergence(self.reader, index, self.target_error)

    def list_member_names(self, index: int) -> list[str]:
        """Return a display name for each ensemble member of the fitted round `index`."""
        kinds = [m.kind.rpartition(":")[2] if m.has_network else "member" for m in self.fits[index].members]
        return [f"{kind} {number}" for number, kind in enumerate(kinds, 1)]

    def classify_rows(self, index: int) -> dict[str, np.ndarray]:
        """Return the expensive rows that were finished, outliers, failed, running and proposed in round `index`.

        For the latest round, the classification is that of the last poll.
        """
        status = self.poller.status
        if index == self.latest_round:
            running = np.array([entry.row for entry in self.poller.running], int)
            proposed = np.setdiff1d(np.flatnonzero(status == Status.PENDING), running)
        else:
            record = self.reader.get_round(index)
            running = np.array(
                [*record.skipped_rows, *range(record.training_row_count, record.proposed_rows.start)], int
            )
            proposed = np.arange(record.proposed_rows.start, record.proposed_rows.stop)
            status = status[: record.training_row_count].copy()
            status[record.skipped_rows] = Status.PENDING
        finished, failed = np.flatnonzero(status == Status.DONE), np.flatnonzero(status == Status.FAILED)
        outliers = np.array(self.fits[index].checks.outlier_rows if index in self.fits else [], int)
        finished = finished[~np.isin(finished, outliers)]
        classes = {
            "finished": finished,
            "left out": outliers,
            "failed": failed,
            "running": running,
            "proposed": proposed,
        }
        is_cheap = self.reader.manifest.is_cheap
        return {name: rows[~is_cheap[rows]] for name, rows in classes.items()}

    def resolve_round(self, index: int | None) -> int:
        """Validate a round's `index`. None selects the latest round, and a negative one counts from the end."""
        if index is not None and not -self.latest_round - 1 <= index <= self.latest_round:
            raise InputError(f"{self.location} has no round {index}; expected 0 to {self.latest_round}")
        return self.latest_round if index is None else index % (self.latest_round + 1)

    def resolve_names(self, names: Sequence[str]) -> list[str]:
        """Validate the parameter `names`, and remove duplicates."""
        for name in names:
            if name not in self.parameters.names:
                suggestion = format_suggestion(name, self.parameters.names)
                raise InputError(f"the posterior of {self.location} has no parameter {name}; {suggestion}")
        return list(dict.fromkeys(names))

    def resolve_pair(self, names: Sequence[str] | None) -> Pair:
        """Return the first two of the parameter `names`, or without any the first default pair."""
        if not names:
            return self.parameters.default_pairs[0]
        selected = self.resolve_names(names)[:2]
        return selected[0], selected[-1]
