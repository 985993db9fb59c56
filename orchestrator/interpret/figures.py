"""Corner plots of the difference distribution, and of the non-linear components."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure

from lensloop.learners.interpret.samples import Samples
from lensloop.orchestrator.formatting.labels import make_math_label
from lensloop.orchestrator.plotting.chart import Chart, Layer, Line, Range, compute_limits, get_series_colour
from lensloop.orchestrator.plotting.contours import make_crosshair, make_density_axes, make_region_layers
from lensloop.orchestrator.plotting.density import CREDIBLE_LEVELS, estimate_chain_density
from lensloop.orchestrator.plotting.render import draw_corner

MAX_PARAMETERS = 8
MAX_CURVES = 3


def plot_differences(differences: np.ndarray, labels: list[str], summary: str) -> Figure:
    """Return a corner plot of the 68%, 95% and 99.7% contours of the differences, with zero marked.

    Args:
        differences: (draw, parameter), equally weighted.
        labels: LaTeX for each parameter, without dollar signs.
        summary: The shift as text, for the title.
    """

    def mark_zero(columns: list[int], limits: list[Range]) -> list[Layer]:
        return make_crosshair([0] * len(columns), limits, get_series_colour(0), "")

    ranges = [compute_limits(np.quantile(column, [1e-4, 1 - 1e-4]), 0, margin=0.05) for column in differences.T]
    labels, levels = [rf"\Delta {label}" for label in labels], (0.997, *CREDIBLE_LEVELS)
    panels = _build_panels(differences, np.ones(len(differences)), labels, ranges, levels, mark_zero)
    return draw_corner(panels, [], f"Parameter shift: {summary}")


def plot_components(posterior: Samples, labels: list[str], curves: np.ndarray) -> Figure:
    """Return a corner plot of the 68% and 95% contours, with the first MAX_CURVES non-linear components.

    Args:
        posterior: Samples, (row, parameter).
        labels: LaTeX for each parameter, without dollar signs.
        curves: (component, point, parameter).
    """

    def make_curves(columns: list[int], _limits: list[Range]) -> list[Layer]:
        return [
            Line(curve[:, columns[0]], curve[:, columns[1]], get_series_colour(index), f"component {index + 1}", 1.9)
            for index, curve in enumerate(curves[:MAX_CURVES] if len(columns) == 2 else ())
        ]

    values, weights = posterior.values, posterior.weights
    extremes = np.quantile(values, [0.001, 0.999], axis=0, weights=weights, method="inverted_cdf")
    ranges = [compute_limits(column) for column in extremes.T]
    return draw_corner(_build_panels(values, weights, labels, ranges, CREDIBLE_LEVELS, make_curves), [])


def _build_panels(
    values: np.ndarray,
    weights: np.ndarray,
    labels: list[str],
    ranges: Sequence[Range],
    levels: Sequence[float],
    make_annotations: Callable[[list[int], list[Range]], list[Layer]],
) -> dict[tuple[int, int], Chart]:
    """Build each panel. `make_annotations` receives its one or two column indices and its x and y limits."""
    panels = {}
    for row, column in np.argwhere(np.tri(min(len(labels), MAX_PARAMETERS))).tolist():
        columns = [column] if row == column else [column, row]
        limits = [ranges[column], (0.0, 1.15) if row == column else ranges[row]]
        density = estimate_chain_density(values[:, columns].T, weights)
        layers = make_region_layers(density, "primary", "", levels=levels)
        axes = make_density_axes([make_math_label(labels[index]) for index in columns], limits)
        panels[row, column] = Chart("panel", "", "", *axes, layers + make_annotations(columns, limits))
    return panels
