"""The posterior of one or two parameters, on a grid that covers the prior and is refined around the posterior."""

import numpy as np
from scipy import ndimage, special

from lensloop.learners.likelihood.ensemble import EnsembleLikelihood
from lensloop.learners.numerics import cells
from lensloop.learners.numerics.resampling import find_tempering_exponent, resample_systematic
from lensloop.learners.posterior.estimate import PosteriorEstimate, WeightedPoints
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.density import compute_log_prior

SEARCH_CELL_COUNT = 40
MAX_ZOOMS = 10


def compute_grid_posterior(
    likelihood: EnsembleLikelihood,
    coordinates: Coordinates,
    cell_count: int,
    max_roughness: float,
    draw_count: int,
    rng: np.random.Generator,
) -> PosteriorEstimate | None:
    """Refine a grid adaptively, and evaluate each member's posterior on it.

    Args:
        likelihood: The ensemble's likelihood of the observation.
        coordinates: The learning coordinates and their prior.
        cell_count: Number of cells per axis.
        max_roughness: Limit on the mean relative density difference between adjacent cells. For a Gaussian that
            difference is 0.8 × cell width / σ.
        draw_count: Number of draws per member.
        rng: Source of all random numbers.

    Returns:
        The posterior, or None if it exceeds `max_roughness`, as a thin diagonal ridge does.
    """
    axis_count = len(coordinates.axes)
    edges = np.linspace(coordinates.bounds[0], coordinates.bounds[1], SEARCH_CELL_COUNT + 1).T
    for zoom in range(MAX_ZOOMS):
        log_mass, log_likelihood = _evaluate_cells(likelihood, coordinates, edges)
        # A peak that is narrower than a cell would be missed, so the likelihood is tempered until the grid resolves it.
        relative = (
            log_likelihood - np.max(log_likelihood, axis=1, where=np.isfinite(log_mass), initial=-np.inf)[:, None]
        )
        exponent = find_tempering_exponent(np.where(np.isfinite(log_mass), 0, -np.inf), relative.max(0), 6**axis_count)
        mass = special.softmax(log_mass + exponent * likelihood.combine_members(log_likelihood))
        is_last = (exponent == 1 and zoom > 0) or zoom == MAX_ZOOMS - 1
        edges = _refine_edges(
            edges, mass.reshape((SEARCH_CELL_COUNT,) * axis_count), cell_count if is_last else SEARCH_CELL_COUNT
        )
        if is_last:
            break
    log_mass, log_likelihood = _evaluate_cells(likelihood, coordinates, edges)
    log_mass -= special.logsumexp(log_mass)
    log_evidence = special.logsumexp(log_mass + log_likelihood, axis=1)
    log_ratio = log_likelihood - log_evidence[:, None]
    mass = np.exp(log_mass + log_ratio)
    if (
        _compute_roughness((likelihood.compute_shares(log_evidence) @ mass).reshape((cell_count,) * axis_count), edges)
        > max_roughness
    ):
        return None
    points, extent, in_support = (
        cells.compute_cell_centres(edges),
        cells.compute_cell_widths(edges),
        np.isfinite(log_mass),
    )
    indices = [resample_systematic(member, draw_count, rng) for member in mass]
    samples = np.array(
        [coordinates.jitter_points(points[member_indices], extent[member_indices], rng) for member_indices in indices]
    )
    cloud = WeightedPoints(points[in_support], extent[in_support], log_mass[in_support], log_ratio[:, in_support])
    order = coordinates.grid_axes
    mass = mass.reshape(-1, *(cell_count,) * axis_count).transpose(0, *np.add(order, 1))
    return PosteriorEstimate(samples, edges[order], mass, log_evidence, cloud)


def _evaluate_cells(
    likelihood: EnsembleLikelihood, coordinates: Coordinates, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's log prior mass, (cell,), and log likelihood, (member, cell)."""
    points = cells.compute_cell_centres(edges)
    return compute_log_prior(coordinates, points) + np.log(cells.compute_cell_volumes(edges)).ravel(), likelihood(
        points
    )


def _refine_edges(edges: np.ndarray, mass: np.ndarray, cell_count: int) -> np.ndarray:
    """Return edges over the same range, with 85% of the cells allocated by `mass` and the rest across the prior."""
    result = []
    for axis, old_edges in enumerate(edges):
        width = np.diff(old_edges)
        marginal = np.moveaxis(mass, axis, 0).reshape(len(width), -1).sum(1)
        # A cell density proportional to the cube root of the probability density minimises a histogram's squared error.
        fraction = ndimage.maximum_filter1d(np.cbrt(marginal * width**2), 3)
        fraction = 0.85 * fraction / fraction.sum() + 0.05 * width / width.sum() + 0.1 / len(width)
        result.append(
            np.interp(np.linspace(0, 1, cell_count + 1), np.r_[0, np.cumsum(fraction)] / fraction.sum(), old_edges)
        )
    return np.array(result)


def _compute_roughness(mass: np.ndarray, edges: np.ndarray) -> float:
    volume = cells.compute_cell_volumes(edges)
    steps = []
    for axis in range(mass.ndim):
        density, cell_volume = np.moveaxis(mass / volume, axis, 0), np.moveaxis(volume, axis, 0)
        steps.append(np.sum(abs(np.diff(density, axis=0)) * np.minimum(cell_volume[1:], cell_volume[:-1])))
    return float(max(steps))
