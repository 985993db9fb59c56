"""Read-only queries on a run whose lease this process holds."""

from collections.abc import Mapping

import numpy as np

from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.state.budget import count_proposed_rows, count_unspent_rows
from lensloop.storage.layout import Manifest, Status
from lensloop.storage.reader import Store
from lensloop.storage.writer import Writer


class CampaignState:
    """The committed state of a run. Code that must not write takes this in place of a `Campaign`.

    Args:
        writer: The open store, whose columns are cached in memory.
        inputs: The store's current config.
    """

    def __init__(self, writer: Writer, inputs: ResolvedConfig) -> None:
        self._writer, self.inputs = writer, inputs

    @property
    def store(self) -> Store:
        """The store, for reading."""
        return self._writer

    @property
    def manifest(self) -> Manifest:
        """The last committed manifest."""
        return self._writer.manifest

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """Every array of `simulations` except `summary`, by name; the first axis has the store's capacity."""
        return self._writer.columns

    @property
    def status(self) -> np.ndarray:
        """The `Status` of each row that has a point, shape (row,)."""
        return self.columns["status"][: self.manifest.rows]

    @property
    def is_proposed(self) -> np.ndarray:
        """Whether each row was proposed by this run rather than imported, shape (row,)."""
        return self.columns["round"][: self.manifest.rows] >= 0

    @property
    def pending_rows(self) -> np.ndarray:
        """Indices of the rows that have a point, and neither a committed nor a held result."""
        return np.setdiff1d(np.flatnonzero(self.status == Status.PENDING), self.manifest.held)

    @property
    def success_durations(self) -> list[float]:
        """Seconds that each successful expensive simulation took, where known."""
        columns = self.columns
        is_expensive_success = (columns["status"] == Status.DONE) & (columns["fidelity"] == 0)
        durations = (columns["finished"] - columns["started"])[is_expensive_success]
        return durations[np.isfinite(durations)].tolist()

    @property
    def unspent_budget(self) -> int:
        """Number of expensive rows that future rounds will propose; 0 once the tolerance is met."""
        return count_unspent_rows(self.manifest, self.inputs.budget)

    @property
    def unproposed_row_count(self) -> int:
        """Number of rows that future rounds will propose, cheap ones included."""
        return self.unspent_budget * (1 + self.inputs.config.cheap_ratio)

    def get_remaining_budget(self, inputs: ResolvedConfig) -> int:
        """Return a config's budget minus the expensive rows proposed so far, which may be negative.

        Args:
            inputs: The current config, or a candidate to replace it.
        """
        return inputs.budget - count_proposed_rows(self.manifest)

    def has_success(self, *, cheap: bool) -> bool:
        """Return whether any row of one simulator has succeeded.

        Args:
            cheap: True for the cheap simulator, False for the expensive one.
        """
        return bool(np.any(self.status[self.manifest.is_cheap == cheap] == Status.DONE))

    def get_next_step(self) -> Step | None:
        """Return the next round if all its training rows have finished, or else None."""
        manifest = self.manifest
        if manifest.finished or not manifest.schedule:
            return None
        step = Step(*(manifest.schedule["steps"] or [(manifest.rows, 0)])[0])
        return step if self.status[: step.training_row_count].all() else None
