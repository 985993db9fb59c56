"""Run each round's further fast draws in the background, while its batch is simulated."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future

import numpy as np

from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.redraws import compute_redraws, list_pending_redraws
from lensloop.orchestrator.driver.validation import ResultValidator
from lensloop.orchestrator.execution.processes.worker import Worker
from lensloop.storage.outcome import Outcome


class RedrawTask:
    """The redraws of a run's last round.

    Args:
        campaign: The run.
        thread: Runs the fast stage's worker. No fit may start in it until `poll_completion` returns True.
        notify: Called, from that thread, when there are results to commit.
    """

    def __init__(self, campaign: Campaign, thread: Executor, notify: Callable[[], None]) -> None:
        self._campaign, self._thread, self._notify = campaign, thread, notify
        # The snapshot keeps an edit during the run from the fast stage, as it does for the executor's workers.
        inputs = campaign.inputs
        self._spec = inputs.simulator_spec.with_snapshot(is_local=True) if inputs.config.redraw_count else None
        self._future: Future[list[Outcome]] | None = None
        self._round_count = 0
        self._stop_event = threading.Event()

    def poll_completion(self, validator: ResultValidator) -> bool:
        """Start the last round's redraws, or commit them through `validator`. Return whether none remains."""
        if self._round_count < (round_count := len(self._campaign.manifest.rounds)):
            self._round_count = round_count
            if draws := list_pending_redraws(self._campaign):
                self._future = self._thread.submit(self._compute_outcomes, draws)
                self._future.add_done_callback(lambda _: self._notify())
        if self._future and self._future.done():
            future, self._future = self._future, None
            validator.commit_redraws(future.result())
        return self._future is None

    def cancel(self) -> None:
        """Make the thread terminate its worker, without waiting for that."""
        self._stop_event.set()

    def _compute_outcomes(self, draws: dict[int, np.ndarray]) -> list[Outcome]:
        assert self._spec
        with contextlib.closing(Worker(self._spec)) as worker:
            return list(compute_redraws(self._campaign, worker, draws, self._stop_event))
