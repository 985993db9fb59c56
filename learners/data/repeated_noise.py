"""Simulations that share their noise, although no seed says so."""

import numpy as np
import scipy

from lensloop.learners.data.emulator import DataFit
from lensloop.learners.data.groups import NoiseGroups, label_equal_rows

MAX_COMPARED_SIMULATIONS = 4000
FALSE_DISCOVERY_RATE = 0.01
MAX_UNSHARED_FRACTION = 0.3
"""Two rows share their noise only if their difference has at most this fraction of its expected variance."""


def regroup_repeated_noise(fit: DataFit, is_undeclared: np.ndarray) -> NoiseGroups | None:
    """Join the simulations whose residuals are too alike to be independent.

    Args:
        fit: A fit that took them as independent.
        is_undeclared: (simulation,) of bool: those with no seed.

    Returns:
        The new groups, or None if no pair was found.
    """
    training = fit.model.training
    compared = np.flatnonzero(is_undeclared)[:MAX_COMPARED_SIMULATIONS]
    if len(compared) < 2:
        return None
    residuals = fit.noise.residuals[training.first_row[compared]]
    residuals = residuals / (np.sqrt(np.mean(residuals**2, axis=0)) + 1e-300)
    squares = scipy.spatial.distance.pdist(residuals, "sqeuclidean") / (2 * residuals.shape[1])
    # Satterthwaite's degrees of freedom, from the upper half of the distances, which shared noise does not touch.
    median, upper = np.quantile(squares[squares > MAX_UNSHARED_FRACTION], [0.5, 0.84])
    freedom = min(2 / (upper / median - 1 + 1e-9) ** 2, residuals.shape[1])
    # The largest threshold at which few of the close pairs would be close by chance (Benjamini & Hochberg 1995).
    smallest = np.sort(squares[squares < MAX_UNSHARED_FRACTION])
    by_chance = len(squares) * scipy.stats.chi2.cdf(smallest * freedom, freedom)
    if not (is_significant := by_chance < FALSE_DISCOVERY_RATE * np.arange(1, len(smallest) + 1)).any():
        return None
    is_close = squares <= smallest[is_significant][-1]
    labels = training.groups.seed.copy()
    adjacency = scipy.sparse.csr_array(scipy.spatial.distance.squareform(is_close))
    labels[compared] = len(labels) + scipy.sparse.csgraph.connected_components(adjacency)[1]
    return NoiseGroups(label_equal_rows(labels), training.groups.point)
