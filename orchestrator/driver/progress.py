"""Show a run's progress on standard error: a bar on a terminal, and always one line per round."""

import contextlib
import sys
from typing import Self

import numpy as np
import rich.console
import rich.progress

from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.formatting.text import escape_control_characters, format_constraint
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.layout import Status


class ProgressDisplay:
    """A context manager that shows the bar while it is entered.

    Args:
        quiet: Print nothing.
    """

    def __init__(self, *, quiet: bool) -> None:
        self._console = rich.console.Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=30),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (self._console.is_terminal or self._console.is_jupyter) or quiet,
        )
        self._task_id = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with contextlib.suppress(OSError):  # The run may have stopped because its terminal was closed.
                self._bar.stop()

    def update_bar(self, state: CampaignState, worker_count: int, fitting_round: int | None) -> None:
        """Redraw the bar.

        Args:
            state: The run.
            worker_count: Number of workers that are ready.
            fitting_round: Index of the round being fitted, if any.
        """
        is_cheap = state.manifest.is_cheap
        status = state.status[~is_cheap]
        notes = [f"{worker_count} worker{'s' * (worker_count != 1)}"] if worker_count else []
        if failure_count := np.sum(status == Status.FAILED):
            notes.append(f"{failure_count} failed")
        if cheap_count := np.count_nonzero(state.status[is_cheap]):
            notes.append(f"{cheap_count} cheap")
        if fitting_round:
            notes.append(f"fitting round {fitting_round}")
        self._bar.update(
            self._task_id,
            total=len(status) + state.unspent_budget,
            completed=int(np.count_nonzero(status)),
            description=", ".join(notes) or "starting",
            refresh=True,
        )

    def print_round(self, state: CampaignState) -> None:
        """Print one line for the last round of the run `state`, if that round has a posterior."""
        reader = RunReader(state.store)
        if not (record := reader.find_posterior_round()):
            return
        result = "blind"
        if not reader.is_blind:
            constraints = reader.get_constraints(record.index)
            name = "s_8" if "s_8" in constraints else next(iter(constraints))
            result = f"{name} = {format_constraint(constraints[name])}"
        simulation_count = record.count_training_simulations(state.manifest.is_cheap)
        line = (
            f"Round {record.index}, {simulation_count} simulations: {result}, "
            f"error {record.convergence['disagreement']:.2f}σ"
        )
        with contextlib.suppress(OSError):  # Standard error may be a file on a full disk.
            self._console.print(escape_control_characters(line), soft_wrap=True)
