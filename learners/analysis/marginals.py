"""What papers quote of weighted samples: highest-density intervals, one-sided limits and figures of merit."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

MIN_DIP = 0.7
"""Two intervals stay separate only if the density between them falls below this fraction of their threshold."""


@dataclass(frozen=True)
class CredibleBounds:
    """The bounds of one parameter at one credible level."""

    level: float
    hdi: list[list[float]]
    """The highest-density region, as [low, high] for each mode."""
    equal_tailed: list[float]
    lower_limit: float
    upper_limit: float
    """The posterior mass below it is `level`."""
    kind: Literal["interval", "upper_limit", "lower_limit", "unconstrained"]
    """Which to quote, from the ends of the prior at which the density is still high."""


@dataclass(frozen=True)
class Marginal:
    """The posterior of one parameter."""

    mean: float
    std: float
    median: float
    mode: float
    bounds: list[CredibleBounds]


def summarise_marginal(
    values: np.ndarray, weights: np.ndarray, prior_range: tuple[float, float], levels: Sequence[float]
) -> Marginal:
    """Summarise the samples of one parameter, with GetDist's boundary-corrected density estimate (Lewis 2019).

    Args:
        values: (sample,).
        weights: Positive weights, (sample,).
        prior_range: The ends of the prior.
        levels: Credible levels, each between 0 and 1.
    """
    from getdist import MCSamples

    def compute_quantile(series: np.ndarray, level: float) -> float:
        return float(np.quantile(series, level, weights=weights, method="inverted_cdf"))

    mean = float(np.average(values, weights=weights))
    std = float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
    if not np.ptp(values) > 1e-12 * abs(mean):
        constant = [CredibleBounds(level, [[mean, mean]], [mean, mean], mean, mean, "interval") for level in levels]
        return Marginal(mean, 0.0, mean, mean, constant)
    # GetDist takes a column with a tiny spread for a fixed parameter, so it gets standardised values.
    ends = (np.array([min(prior_range[0], values.min()), max(prior_range[1], values.max())]) - mean) / std
    with _suppress_getdist_output():
        estimate = MCSamples(
            samples=((values - mean) / std)[:, None],
            weights=weights,
            names=["x"],
            ranges={"x": ends.tolist()},
            sampler="uncorrelated",
        ).get1DDensity("x")
    grid, density = mean + std * estimate.x, estimate.P / estimate.P.max()
    end_densities, sample_densities = np.interp(ends, estimate.x, density, 0, 0), np.interp(values, grid, density, 0, 0)
    # Rounding may put an end just beyond a grid that reaches it.
    end_densities = np.where(np.isclose(ends, estimate.x[[0, -1]]), density[[0, -1]], end_densities)
    bounds = []
    for level in levels:
        # A two-sided interval of a Gaussian ends at this density, relative to its peak.
        is_low_open, is_high_open = end_densities > np.exp(-(special.ndtri((1 + level) / 2) ** 2) / 2)
        bounds.append(
            CredibleBounds(
                level,
                _find_intervals(grid, density, compute_quantile(sample_densities, 1 - level)),
                [compute_quantile(values, (1 + sign * level) / 2) for sign in (-1, 1)],
                compute_quantile(values, 1 - level),
                compute_quantile(values, level),
                ("unconstrained" if is_high_open else "upper_limit")
                if is_low_open
                else ("lower_limit" if is_high_open else "interval"),
            )
        )
    return Marginal(mean, std, compute_quantile(values, 0.5), float(grid[density.argmax()]), bounds)


def compute_figure_of_merit(values: np.ndarray, weights: np.ndarray) -> float | None:
    """Return 1 / √det(covariance), or None if the parameters are linearly dependent.

    Args:
        values: (sample, parameter).
        weights: (sample,).
    """
    covariance = np.cov(values.T, aweights=weights, ddof=0)
    determinant = np.linalg.det(covariance)
    return float(determinant**-0.5) if determinant > 1e-12 * np.prod(np.diag(covariance)) else None


@contextmanager
def _suppress_getdist_output() -> Iterator[None]:
    """Discard what GetDist prints, and its notes on the root logger about bandwidths and uneven weights."""
    from getdist import chains

    saved_verbosity, saved_level = chains.print_load_details, logging.root.manager.disable
    # Without a handler, `logging.warning` would install one in the user's process.
    handler, chains.print_load_details = logging.NullHandler(), False
    logging.root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        chains.print_load_details = saved_verbosity
        logging.disable(saved_level)
        logging.root.removeHandler(handler)


def _find_intervals(grid: np.ndarray, density: np.ndarray, threshold: float) -> list[list[float]]:
    """Return the intervals of `grid` where `density` is at least `threshold`, joined across shallow dips."""
    excess = density - threshold
    edges = np.flatnonzero(np.diff(np.r_[False, excess >= 0, False])).reshape(-1, 2)

    def find_crossing(index: int) -> float:
        if index in (0, len(grid)):
            return float(grid[min(index, len(grid) - 1)])
        fraction = excess[index - 1] / (excess[index - 1] - excess[index])
        return float(grid[index - 1] + fraction * (grid[index] - grid[index - 1]))

    runs = [edges[0].tolist()]
    for start, stop in edges[1:].tolist():
        if density[runs[-1][1] : start].min() < MIN_DIP * threshold:
            runs.append([start, stop])
        runs[-1][1] = stop
    return [[find_crossing(start), find_crossing(stop)] for start, stop in runs]
