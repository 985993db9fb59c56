"""A nearest-neighbour estimate of the simulator's failure rate as a function of the parameters."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

MAX_ROWS = 4000
NEIGHBOUR_COUNTS = (2, 4, 8, 16, 32)
MIN_EVIDENCE = 4.0
"""Required gain in leave-one-out log likelihood over a constant failure rate, in nats."""


@dataclass(frozen=True)
class FailureMap:
    """The fraction of failures among the nearest simulations of a point."""

    tree: KDTree
    metric: np.ndarray
    """(parameter, axis): the linear map to the space in which `tree` measures distance."""
    failed: np.ndarray
    """(simulation,): 1.0 for a failure, else 0.0."""
    neighbour_count: int

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the failure rate at each point, (point,).

        Args:
            points: Points in learning coordinates, (point, parameter).
        """
        return self.failed[self.tree.query(points @ self.metric, self.neighbour_count, eps=0.5)[1]].mean(1)


def fit_failure_map(points: np.ndarray, failed: np.ndarray) -> FailureMap | None:
    """Select the metric and the neighbour count by leave-one-out likelihood.

    Args:
        points: Finished simulations in learning coordinates, (simulation, parameter).
        failed: Whether each simulation failed, (simulation,).

    Returns:
        The best map, or None if none improves on a constant failure rate by `MIN_EVIDENCE`.
    """
    stride = -(-len(points) // MAX_ROWS)
    points, failed = points[::stride], failed[::stride].astype(float)
    if not 2 < failed.sum() < len(failed):
        return None
    rate = failed.mean()

    def compute_log_likelihood(probability: np.ndarray | float) -> float:
        return float(np.sum(np.log(np.where(failed, probability, 1 - probability))))

    # A failure boundary is usually a threshold on one parameter or one linear combination. Distance in all parameters
    # blurs it, so one-dimensional projections are tried too.
    scaled = np.diag(1 / (points.std(0) + 1e-300))
    direction = scaled @ np.linalg.lstsq((points - points.mean(0)) @ scaled, failed - rate)[0]
    best, best_score = None, compute_log_likelihood(rate) + MIN_EVIDENCE
    for index, metric in enumerate([scaled, *scaled.T[:, :, None], direction[:, None]]):
        tree = KDTree(points @ metric)
        nearest = failed[tree.query(tree.data, min(NEIGHBOUR_COUNTS[-1] + 1, len(points)))[1][:, 1:]]
        penalty = points.shape[1] if index > points.shape[1] else 0
        for count in (n for n in NEIGHBOUR_COUNTS if n <= nearest.shape[1]):
            score = compute_log_likelihood((nearest[:, :count].sum(1) + rate / 2) / (count + 0.5)) - penalty
            if score > best_score:
                best, best_score = FailureMap(tree, metric, failed, count), score
    return best
