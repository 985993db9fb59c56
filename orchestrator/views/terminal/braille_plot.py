"""Plot the posterior in Braille characters, or the simulated points while there is no posterior."""

from functools import lru_cache

import numpy as np
from rich.text import Text

from lensloop.orchestrator.formatting.labels import make_parameter_label
from lensloop.orchestrator.plotting.chart import Range, downsample_rows
from lensloop.orchestrator.plotting.contours import compute_contour_limits
from lensloop.orchestrator.plotting.density import CREDIBLE_LEVELS, Density1D
from lensloop.orchestrator.views.model.parameters import Pair, ParameterViewModel
from lensloop.orchestrator.views.model.run import RunViewModel

_LABEL_WIDTH = 6
_DOT_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
"""The bit of each dot in a Braille code point, (row, column)."""


def render_braille_plot(view: RunViewModel, width: int, height: int) -> list[Text]:
    """Plot the first default pair, with the 68% region filled and the 95% region outlined.

    Args:
        view: The run.
        width: In terminal cells, axis labels included.
        height: In lines, axis labels included.
    """
    parameters, index = view.parameters, view.latest_round
    row_count, column_count = height - 2, width - _LABEL_WIDTH - 1
    pair, shape = parameters.default_pairs[0], (4 * row_count, 2 * column_count)
    if index in view.fits:
        dots, x_limits, y_limits = _rasterise_posterior(parameters, index, pair, shape)
    else:
        x_limits, y_limits = parameters.ranges[pair[0]], parameters.ranges[pair[1]]
        points = parameters.compute_points(downsample_rows(view.classify_rows(index)["finished"], 500), pair)
        dots = np.histogram2d(points[:, 1], points[:, 0], shape, (y_limits, x_limits))[0] > 0
    codes = 0x2800 + np.einsum("aibj,ij->ab", dots[::-1].reshape(row_count, 4, -1, 2), _DOT_BITS)
    x_name, y_name = (make_parameter_label(name).text for name in pair)
    y_labels = [""] * row_count
    if pair[0] != pair[1]:
        y_labels[0], y_labels[row_count // 2] = _format_tick(y_limits[1]), y_name[:_LABEL_WIDTH]
        y_labels[-1] = _format_tick(y_limits[0])
    lines = [
        Text.assemble((f"{label:>{_LABEL_WIDTH}}│", "dim"), ("".join(map(chr, row)).replace("\u2800", " "), "blue"))
        for label, row in zip(y_labels, codes, strict=True)
    ]
    low, high = map(_format_tick, x_limits)
    name_width = max(column_count - len(low) - len(high), 2)
    x_labels = f"{'':{_LABEL_WIDTH + 1}}{low}{x_name[: name_width - 2]:^{name_width}}{high}"
    return [*lines, Text(f"{'':{_LABEL_WIDTH}}└{'─' * column_count}", "dim"), Text(x_labels, "dim")]


def _format_tick(value: float) -> str:
    return next(text for digits in (3, 2, 1) if len(text := f"{value:.{digits}g}") <= _LABEL_WIDTH or digits == 1)


@lru_cache(1)
def _rasterise_posterior(
    parameters: ParameterViewModel, index: int, pair: Pair, shape: tuple[int, int]
) -> tuple[np.ndarray, Range, Range]:
    """Return a boolean image of `shape`, (y, x), and the limits of its x and y axes."""
    density = parameters.get_density(index, pair)
    x_limits, y_limits = compute_contour_limits([density], [parameters.ranges[name] for name in pair])
    x, y = np.linspace(*x_limits, 2 * shape[1] + 1)[1::2], np.linspace(*y_limits, 2 * shape[0] + 1)[1::2]
    if isinstance(density, Density1D):
        return y[:, None] < np.interp(x, density.x, density.relative_density[0], 0, 0), x_limits, y_limits
    outer, inner = (_rasterise_rings(density.find_credible_region(level), x, y) for level in CREDIBLE_LEVELS)
    padded = np.pad(outer, 1)
    eroded = padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
    return inner | (outer & ~eroded), x_limits, y_limits


def _rasterise_rings(rings: list[np.ndarray], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return whether each lattice point is inside `rings` by the even-odd rule, (y, x)."""
    crossings = np.zeros((len(y), len(x) + 1), int)
    for ring in rings:
        row, edge = np.nonzero((ring[:-1, 1] < y[:, None]) != (ring[1:, 1] < y[:, None]))
        start, step = ring[edge], ring[edge + 1] - ring[edge]
        x_crossing = start[:, 0] + step[:, 0] * (y[row] - start[:, 1]) / step[:, 1]
        np.add.at(crossings, (row, np.searchsorted(x, x_crossing)), 1)
    return crossings.cumsum(1)[:, :-1] % 2 == 1
