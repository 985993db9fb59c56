"""Turn a store's rows into requests for its workers."""

import numpy as np

from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.seeds import generate_matched_seed
from lensloop.orchestrator.execution.processes.worker import SimulationRequest
from lensloop.orchestrator.state.records import read_round_arrays


def build_requests(state: CampaignState, rows: np.ndarray) -> list[SimulationRequest]:
    """Return the request of each of some proposed rows.

    Args:
        state: The run.
        rows: The rows' indices.
    """
    columns, config, draws = state.columns, state.inputs.config, read_proposed_draws(state, rows)
    matched_seed, requests = generate_matched_seed(config.seed), []
    for row, theta, seed in zip(rows.tolist(), columns["theta"][rows], columns["seed"][rows].tolist(), strict=True):
        fast_values = append_derived_values(state.inputs, theta, draws[row]) if draws else None
        params, is_cheap = config.space.get_parameter_values(theta), bool(columns["fidelity"][row])
        requests.append(SimulationRequest(row, params, seed, is_cheap, fast_values, seed == matched_seed))
    return requests


def read_proposed_draws(state: CampaignState, rows: np.ndarray) -> dict[int, np.ndarray]:
    """Return, by row, the (draw, fast parameter) values that its round proposed; empty with no fast parameter.

    Args:
        state: The run.
        rows: The indices of proposed rows.
    """
    draws: dict[int, np.ndarray] = {}
    round_indices = state.columns["round"][rows]
    for index in np.unique(round_indices).tolist() if state.manifest.fast_parameters else ():
        entry = state.manifest.rounds[index]
        proposals = read_round_arrays(state.store, index, ["proposal_fast"])[0]["proposal_fast"][1]
        # The cheap simulator's rows come first, and take the last proposals.
        proposals = np.roll(proposals, entry["cheap"], axis=0)
        draws |= {row: proposals[row - entry["start"]] for row in rows[round_indices == index].tolist()}
    return draws


def append_derived_values(inputs: ResolvedConfig, theta: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the values of the fast parameters, followed by those of `inputs.config.fast_derived`: (draw, name).

    Args:
        inputs: The run's config.
        theta: The simulation's point, (parameter,).
        draws: (draw, fast parameter).
    """
    if not (names := inputs.config.fast_derived):
        return draws
    space, points = inputs.config.space, np.tile(theta, (len(draws), 1))
    points[:, np.isin(space.names, space.fast)] = draws
    return np.hstack([draws, [[values[name] for name in names] for values in map(space.get_parameter_values, points)]])
