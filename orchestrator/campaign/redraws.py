"""Give kept maps more draws of the fast parameters, at no cost to the budget.

A round's record names the rows, and their numbers of realisations at that time. The draws are committed before the
next fit, so a resumed run finds which of them are missing, and its fits see the same rows as an unbroken run's.
"""

import logging
import threading
from collections.abc import Iterator

import numpy as np

from lensloop.learners.records import LabelledArray, Record
from lensloop.orchestrator.campaign.simulation_requests import append_derived_values
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.errors import RunError
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
from lensloop.orchestrator.state.records import read_round_arrays
from lensloop.simulators.fast_stage import list_distinct_draws
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.layout import Origin, Status
from lensloop.storage.outcome import Outcome

logger = logging.getLogger("lensloop")

MIN_TIMEOUT_SECONDS = 300.0
TIMEOUT_FACTOR = 20
"""Times the slowest whole simulation, which includes as many draws."""
_POLL_SECONDS = 0.25


def plan_redraws(state: CampaignState, record: Record, training_row_count: int) -> dict[str, LabelledArray]:
    """Return the arrays `redraw_row` and `redraw_start` for a round that proposes a batch; empty if it has no redraws.

    Rows are chosen by their parameters alone, since a choice that saw their data would bias the likelihood.

    Args:
        state: The run.
        record: The learner's result.
        training_row_count: The round was fitted to the rows before this index.
    """
    config, columns, posterior = state.inputs.config, state.columns, record.attrs.get("posterior")
    if not (config.redraw_count and posterior):
        return {}
    rows = np.array(sorted(int(name) for name in state.store.backend.list_directory("maps/") if name.isdecimal()), int)
    rows = rows[rows < training_row_count]
    rows = rows[(columns["status"][rows] == Status.DONE) & (columns["origin"][rows] == Origin.RUN)]
    space, counts = config.space, columns["realisations"][rows]
    values = space.append_derived(columns["theta"][rows][:, np.isin(space.names, space.inferred)])
    squares = np.zeros(len(rows))
    for name, column in zip(space.reported, values.T, strict=True):
        if name not in (*space.fast, *config.fast_derived) and name in posterior and posterior[name]["std"] > 0:
            squares += ((column - posterior[name]["mean"]) / posterior[name]["std"]) ** 2
    # Rows near the posterior go first, and those with few draws before those with many.
    order = np.argsort((1 + squares) * counts, kind="stable")
    order = order[: min(config.redraw_count, len(record.arrays["proposals"][1]))]
    return (
        {"redraw_row": (("redraw",), rows[order]), "redraw_start": (("redraw",), counts[order])} if order.size else {}
    )


def list_pending_redraws(state: CampaignState) -> dict[int, np.ndarray]:
    """Return, by row, the (draw, fast parameter) values that the last round planned and that are not yet stored.

    Args:
        state: The run.
    """
    if not (state.inputs.config.redraw_count and state.manifest.rounds):
        return {}
    names = ["redraw_row", "redraw_start", "proposal_fast"]
    arrays = read_round_arrays(state.store, len(state.manifest.rounds) - 1, names)[0]
    if "redraw_row" not in arrays:
        return {}
    # The batch's own draws follow the round's posterior, and serve any simulation equally well.
    plan = zip(*(arrays[name][1] for name in names), strict=False)
    return {int(row): draws for row, start, draws in plan if state.columns["realisations"][row] == start}


def compute_redraws(
    state: CampaignState, worker: Worker, draws: dict[int, np.ndarray], stop: threading.Event
) -> Iterator[Outcome]:
    """Yield each row's stored realisations followed by new ones. This only reads the store.

    A row whose maps are damaged, or whose fast stage fails, keeps the realisations that it has.

    Args:
        state: The run.
        worker: Runs the fast stage, on this machine.
        draws: The result of `list_pending_redraws`.
        stop: Ends the iteration early when set.
    """
    inputs = state.inputs
    assert inputs.config.simulator
    timeout = inputs.config.simulator.timeout
    timeout = timeout or max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * max(state.success_durations, default=0))
    for row, stored in state.store.read_row_results(np.array(list(draws))).items():
        try:
            maps = {name: values for name, (_, values) in state.store.record(f"maps/{row}")[0].items()}
        except CorruptStoreError as error:
            logger.warning("simulation %d gets no more fast draws: %s", row, error)
            continue
        assert stored.fast is not None
        theta = state.columns["theta"][row]
        request = SimulationRequest(
            row,
            inputs.config.space.get_parameter_values(theta),
            int(state.columns["seed"][row]),
            fast_values=append_derived_values(inputs, theta, draws[row]),
            kept_maps=maps,
            first_draw=len(list_distinct_draws(stored.fast)),
        )
        report = worker.run_simulations([request], timeout, _POLL_SECONDS)
        while report.running is not None and not stop.is_set():
            report = worker.run_simulations([], timeout, _POLL_SECONDS)
        if stop.is_set():
            return
        if report.load_error:
            logger.warning("kept maps get no more fast draws, since %s", report.load_error)
            return
        if report.killed:
            raise RunError(
                f"the fast stage was killed on the driver's machine, on the kept maps of simulation {row}: "
                f"{report.killed[0].message}. Resume the run; if that machine lacks memory, set simulator.redraws = 0"
            )
        (outcome,) = report.finished
        if outcome.summary is None or outcome.summary.shape[1] != state.manifest.features:
            logger.warning("simulation %d gets no more fast draws: %s", row, outcome.message or "wrong vector length")
            continue
        stored.dependencies = outcome.dependencies
        yield stored.append_realisations(outcome)
