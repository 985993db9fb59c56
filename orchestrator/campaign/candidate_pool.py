"""Which of a config's candidates a run may still propose."""

import numpy as np

from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.errors import InputError

POINT_TOLERANCE = 1e-4
"""An imported result belongs to a point if they differ by at most this fraction of each prior's range."""


def list_unused_candidates(inputs: ResolvedConfig, theta: np.ndarray, is_imported: np.ndarray) -> np.ndarray:
    """Return the candidates that no row of a store has, (candidate, parameter).

    Args:
        inputs: A config with candidates.
        theta: The store's points, (row, parameter).
        is_imported: (row,) of bool. Such a point may have been printed with fewer digits than its candidate.
    """
    from scipy.spatial import KDTree

    space, candidates = inputs.config.space, inputs.candidates
    assert candidates is not None
    is_compared = np.isin(space.names, space.inferred) & ~np.isin(space.names, space.fast)
    scale = POINT_TOLERANCE * np.ptp([space.ranges[name] for name in space.names], axis=1)[is_compared]
    points, is_unused = candidates[:, is_compared] / scale, np.ones(len(candidates), bool)
    tree = KDTree(points)
    # Candidates may differ only in nuisance parameters, so each row uses up the nearest unused one at its point.
    for row, indices in enumerate(tree.query_ball_point(theta[:, is_compared] / scale, is_imported * 1.0, np.inf)):
        if indices := [index for index in sorted(indices) if is_unused[index]]:
            distances = np.abs(candidates[indices] - theta[row])[:, ~np.isin(space.names, space.fast)].sum(axis=1)
            is_unused[indices[distances.argmin()]] = False
    return candidates[is_unused]


def require_enough_candidates(inputs: ResolvedConfig, state: CampaignState | None = None) -> None:
    """Raise `InputError` if a config's budget needs more candidates than remain.

    Args:
        inputs: The config.
        state: The run, if it exists.
    """
    if (candidates := inputs.candidates) is None:
        return
    required_count = state.get_remaining_budget(inputs) if state else inputs.budget
    if state:
        candidates = list_unused_candidates(inputs, state.columns["theta"][: state.manifest.rows], ~state.is_proposed)
    if required_count > len(candidates):
        raise InputError(
            f"{inputs.path}: budget.simulations = {inputs.budget} needs {required_count} more points, but "
            f"acquisition.candidates has {len(candidates)} unused rows inside the prior; expected a budget of at most "
            f"{inputs.budget - required_count + len(candidates)}, or more candidates"
        )
