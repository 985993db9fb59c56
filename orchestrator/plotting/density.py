"""Kernel density estimates in one and two dimensions, and their contours, fast enough for interactive use.

A density has layers. Layer 0 is the posterior, and any others are the members of its ensemble.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import contourpy
import numpy as np

from lensloop.orchestrator.plotting.chart import Range

CREDIBLE_LEVELS = (0.95, 0.68)
CELL_COUNT = 88
BANDWIDTH_FACTORS = (1.6, 1.0, 0.6, 0.36, 0.2)
"""Candidate multiples of the reference bandwidth. The first widens a well-sampled Gaussian by under 1%."""
MIN_GAIN_NATS = 0.005
"""Each step to a smaller bandwidth must gain this much on held-out samples, since the scores are noisy."""
UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True)
class Density1D:
    x: np.ndarray
    density: np.ndarray
    """(layer, x)."""

    @property
    def relative_density(self) -> np.ndarray:
        """(layer, x): in units of the peak of layer 0."""
        return self.density / self.density[0].max()

    def find_credible_mask(self, level: float) -> np.ndarray:
        """Return a mask over `x` of the highest-density region that holds the fraction `level` of layer 0."""
        return self.density[0] >= _find_threshold(self.density[0], self.density[0], level)


@dataclass(frozen=True)
class Density2D:
    x: np.ndarray
    y: np.ndarray
    """Both (row, column): a mesh, which may be curvilinear."""
    density: np.ndarray
    mass: np.ndarray
    """Both (layer, row, column)."""
    y_range: Range = UNBOUNDED
    """Contours are clipped to it, since the mesh may extend beyond the prior."""

    def find_credible_region(self, level: float, layer: int = 0) -> list[np.ndarray]:
        """Return the rings of the highest-density region that holds the fraction `level` of `layer`."""
        return self.trace_contours(self.density[layer], _find_threshold(self.density[layer], self.mass[layer], level))

    def trace_contours(self, values: np.ndarray, threshold: float) -> list[np.ndarray]:
        """Return closed rings, each (point, 2), around where `values`, (row, column), exceed `threshold`."""
        generator = contourpy.contour_generator(self.x, self.y, values, fill_type="ChunkCombinedOffset")
        (points,), (offsets,) = generator.filled(threshold, np.inf)  # type: ignore[misc]
        if points is None or offsets is None:
            return []
        return np.split(np.column_stack([points[:, 0], np.clip(points[:, 1], *self.y_range)]), offsets[1:-1])


type Density = Density1D | Density2D


def compute_mesh_nodes(edges: np.ndarray) -> np.ndarray:
    """Return the centres of the cells between `edges`. The outer two move to the ends, so that contours reach them."""
    return np.r_[edges[0], (edges[1:-2] + edges[2:-1]) / 2, edges[-1]]


def estimate_density(columns: np.ndarray, weights: np.ndarray, bounds: Sequence[Range]) -> Density:
    """Estimate the density of weighted samples.

    Args:
        columns: The samples, (dimension, sample), in one or two dimensions.
        weights: Their weights in each layer, (layer, sample).
        bounds: The support in each dimension. The kernel is renormalised at its edges.
    """
    if len(columns) == 1:
        edges = _choose_edges(columns[0], weights[0], bounds[0])
        density = _estimate_on_grid([columns[0]], [edges], weights, np.ones((CELL_COUNT, 1)))[0][..., 0]
        return Density1D(compute_mesh_nodes(edges), density / np.diff(edges))
    # Subtracting a cubic trend is an area-preserving shear, after which the kernel cannot widen a curved degeneracy.
    (x, y), (x_range, y_range) = columns, bounds
    trend = np.polynomial.Polynomial.fit(x, y, 3, w=np.sqrt(weights[0]))
    # The jitter gives the density a finite width where y is a function of x.
    residual = y - trend(x) + 0.002 * _compute_std(y, weights[0]) * np.random.default_rng(0).standard_normal(len(y))
    x_edges, y_edges = _choose_edges(x, weights[0], x_range), _choose_edges(residual, weights[0], UNBOUNDED)
    x_nodes = compute_mesh_nodes(x_edges)
    offset = trend(x_nodes)[:, None]
    support = np.diff(np.clip(offset + y_edges, *y_range), axis=1) / np.diff(y_edges)
    density, mass = _estimate_on_grid([x, residual], [x_edges, y_edges], weights, support)
    return Density2D(
        np.repeat(x_nodes[:, None], CELL_COUNT, 1), offset + compute_mesh_nodes(y_edges), density, mass, y_range
    )


def estimate_chain_density(columns: np.ndarray, weights: np.ndarray) -> Density:
    """Estimate a one-layer density from `columns`, (dimension, sample), and `weights`, within the samples' range."""
    return estimate_density(columns, weights[None], [(column.min(), column.max()) for column in columns])


def _find_threshold(density: np.ndarray, mass: np.ndarray, level: float) -> float:
    order = np.argsort(-density, axis=None)
    cumulative = np.cumsum(mass.flat[order])
    threshold = float(density.flat[order[np.searchsorted(cumulative, level * cumulative[-1])]])
    return max(threshold, 1e-9 * density.max(), 1e-300)


def _compute_std(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.sqrt(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)))


def _choose_edges(values: np.ndarray, weights: np.ndarray, bounds: Range) -> np.ndarray:
    low, high = np.quantile(values, [0.001, 0.999], weights=weights, method="inverted_cdf")
    margin = 0.15 * (high - low) or 1e-6 * abs(high) or 1.0
    return np.linspace(max(low - margin, bounds[0]), min(high + margin, bounds[1]), CELL_COUNT + 1)


def _estimate_on_grid(
    columns: list[np.ndarray], edges: list[np.ndarray], weights: np.ndarray, support: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each layer's smoothed and raw mass per cell. `support` is the fraction of each cell inside the prior."""
    positions = np.array([(values - e[0]) / (e[1] - e[0]) for values, e in zip(columns, edges, strict=True)])
    is_on_grid = ((positions >= 0) & (positions <= CELL_COUNT)).all(0)
    positions, weights = positions[:, is_on_grid], weights[:, is_on_grid]
    cells = np.ravel_multi_index(tuple(positions.astype(int)), (CELL_COUNT,) * len(columns), mode="clip")
    stds = np.array([_compute_std(values, weights[0]) for values in positions])

    def compute_histogram(weight: np.ndarray) -> np.ndarray:
        return np.bincount(cells, weight, support.size).reshape(support.shape) / max(weight.sum(), 1e-300)

    def compute_bandwidths(weight: np.ndarray) -> np.ndarray:
        effective_count = weight.sum() ** 2 / np.sum(weight**2) if weight.any() else 1.0
        return 0.9 * effective_count**-0.1 * stds

    # The split hashes the position, so that a chain's repeated samples cannot leak into the validation half.
    is_training = (positions[0] * 1e4) % 1 < 0.5
    training, validation = compute_histogram(weights[0] * is_training), compute_histogram(weights[0] * ~is_training)
    reference = compute_bandwidths(weights[0])

    def score_bandwidths(steps: tuple[int, ...]) -> float:
        density = _smooth_histogram(training, reference * np.take(BANDWIDTH_FACTORS, steps), support)
        return np.sum(validation * np.log(density + 0.01 / support.size)) - MIN_GAIN_NATS * sum(steps)

    candidates = product(range(len(BANDWIDTH_FACTORS)), repeat=len(columns))
    factors = np.take(BANDWIDTH_FACTORS, max(candidates, key=score_bandwidths))
    mass = np.array([compute_histogram(weight) for weight in weights])
    layers = zip(mass, weights, strict=True)
    return np.array([_smooth_histogram(m, compute_bandwidths(w) * factors, support) for m, w in layers]), mass


def _smooth_histogram(mass: np.ndarray, bandwidths: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Apply a Gaussian kernel with boundary renormalisation and one multiplicative bias correction.

    Lewis 2019 (arXiv:1910.13970) describes both. `bandwidths` are in cells.
    """
    offsets = np.arange(CELL_COUNT)
    distances = abs(offsets[:, None] - offsets)
    # Capping the exponent avoids subnormal products, which are slow.
    kernels = [np.exp(-0.5 * np.minimum((offsets / max(width, 0.7)) ** 2, 150)).take(distances) for width in bandwidths]

    def apply_kernels(values: np.ndarray) -> np.ndarray:
        return kernels[0] @ values @ kernels[1] if len(kernels) == 2 else kernels[0] @ values

    normalisation = apply_kernels(support)
    normalisation = np.maximum(normalisation, 0.05 * normalisation.max())
    pilot = apply_kernels(mass) / normalisation
    density = pilot * apply_kernels(mass / (pilot + 1e-100)) / normalisation
    return density / max(np.sum(density * support), 1e-300)
