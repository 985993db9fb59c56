"""Charts in the plane of two parameters: the posterior, and the simulated points."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lensloop.orchestrator.formatting.labels import Label
from lensloop.orchestrator.plotting.chart import (
    Area,
    Chart,
    Layer,
    Line,
    Marker,
    Points,
    Range,
    downsample_rows,
    get_series_colour,
    join_paths,
    make_band,
)
from lensloop.orchestrator.plotting.contours import (
    compute_contour_limits,
    make_crosshair,
    make_density_axes,
    make_region_layers,
)
from lensloop.orchestrator.plotting.density import CREDIBLE_LEVELS, Density1D, Density2D
from lensloop.orchestrator.views.model.parameters import Pair, ParameterViewModel, list_dimensions
from lensloop.orchestrator.views.model.run import RunViewModel

ERROR_LEVELS = (0.05, 0.15, 0.3, 0.5, 0.75)
MAX_EXTENT_FACTOR = 8
"""The acquisition chart spans the prior, or this multiple of the posterior's extent if that is smaller."""


class _PointStyle(NamedTuple):
    colour: str
    marker: Marker
    size: float
    max_count: int


_POINT_STYLES = {
    "finished": _PointStyle("muted", "dot", 4.5, 800),
    "left out": _PointStyle("series4", "diamond", 8, 200),
    "failed": _PointStyle("error", "cross", 7, 200),
    "proposed": _PointStyle("primary", "ring", 7, 200),
    "running": _PointStyle("success", "diamond", 9, 200),
}


def build_posterior_chart(
    view: RunViewModel, index: int, pair: Pair, *, show_members: bool = True, limits: Sequence[Range] = ()
) -> Chart:
    """Build the 68% and 95% regions, with the overlays and a mock's truth.

    Args:
        view: The run.
        index: The index of a fitted round.
        pair: The parameters to plot.
        show_members: Whether to add the contours of each ensemble member.
        limits: The limits of the x and y axes. By default they enclose the contours.
    """
    parameters = view.parameters
    density, overlays = parameters.get_density(index, pair), parameters.compute_overlay_densities(pair)
    bounds = [parameters.compute_bounds(name) for name in pair]
    truth = [parameters.truth[name] for name in list_dimensions(pair)] if parameters.truth else []
    densities = [density, *overlays.values()]
    limits = list(limits) or compute_contour_limits(densities, bounds, all_layers=show_members, point=truth)
    layers = make_region_layers(density, "primary", "Posterior")
    for series, (title, overlay) in enumerate(overlays.items()):
        layers += make_region_layers(overlay, get_series_colour(series), title, 0.5 * isinstance(overlay, Density2D))
    for layer, name in enumerate(view.list_member_names(index) if show_members else (), 1):
        # With overlays, the series colours identify those.
        colour, label = ("primary", "") if overlays else (get_series_colour(layer - 1), name)
        if isinstance(density, Density1D):
            height = density.relative_density[layer]
            layers.append(Line(density.x, height, colour, label, 1))
            limits[1] = (0, max(limits[1][1], 1.05 * height.max()))
        else:
            outer, inner = (join_paths(density.find_credible_region(level, layer)) for level in CREDIBLE_LEVELS)
            layers += [Line(*inner, colour, label, 1), Line(*outer, colour, width=0.7)]
    if truth:
        layers += make_crosshair(truth, limits, "foreground", "Truth")
    caption = "68% and 95% regions. Each thin line is one member of the ensemble; they should nearly coincide."
    return Chart(
        "posterior", "Posterior", caption, *make_density_axes(_make_labels(view, pair), limits), layers, "large"
    )


def build_acquisition_chart(view: RunViewModel, index: int, pair: Pair) -> Chart:
    """Build the simulated and proposed points, over a map of the posterior's error.

    Args:
        view: The run.
        index: The round's index.
        pair: The parameters to plot.
    """
    parameters, rows, is_fitted = view.parameters, view.classify_rows(index), index in view.fits
    background, limits = _build_background(parameters, index if is_fitted else None, pair)
    layers, is_downsampled, hidden_counts = list(background), False, []
    for kind, style in _POINT_STYLES.items():
        if len(selected := downsample_rows(rows[kind], style.max_count)):
            x, y = parameters.compute_points(selected, pair).T
            if pair[0] == pair[1]:  # A golden-ratio jitter by row separates the points, and is stable between polls.
                y = 0.03 + 0.3 * (selected * 0.618034 % 1)
            size = style.size * (0.7 if len(selected) > 150 else 1)
            tooltips = (
                [parameters.format_tooltip(row) for row in selected]
                if kind in ("left out", "failed", "running")
                else ()
            )
            layers.append(Points(x, y, style.colour, f"{len(rows[kind]):,} {kind}", style.marker, size, tooltips))
            is_downsampled |= len(selected) < len(rows[kind])
            if kind in ("left out", "failed") and (count := _count_outside(parameters, rows[kind], pair, limits)):
                hidden_counts.append(f"{count:,} {kind}")
    if is_fitted:
        caption = "Shading shows where the posterior is least certain."
    else:
        caption = "The first simulations fill the prior evenly." if view.poller.status.size and not index else ""
    if hidden_counts:
        caption += f" Outside the default view: {' and '.join(hidden_counts)}."
    if is_downsampled:
        caption += " An even sample of the points is drawn."
    x_axis, y_axis = make_density_axes(_make_labels(view, pair), limits)
    x_extent, y_extent = _build_background(parameters, None, pair)[1]
    axes = replace(x_axis, extent=x_extent), replace(y_axis, extent=y_extent)
    return Chart("acquisition", "Where it simulates, and why", caption.strip(), *axes, layers, "large")


def _count_outside(parameters: ParameterViewModel, rows: np.ndarray, pair: Pair, limits: Sequence[Range]) -> int:
    points = parameters.compute_points(rows, list_dimensions(pair))
    low, high = np.transpose(limits[: points.shape[1]])
    return int(((points < low) | (points > high)).any(axis=1).sum())


def _make_labels(view: RunViewModel, pair: Pair) -> list[Label]:
    return [view.parameters.get_label(name) for name in list_dimensions(pair)]


@lru_cache(16)
def _build_background(parameters: ParameterViewModel, index: int | None, pair: Pair) -> tuple[list[Layer], list[Range]]:
    """Return the error layers of round `index`, if there is one, and the limits of the x and y axes."""
    limits = [parameters.get_prior_extent(name) for name in pair]
    layers: list[Layer] = []
    if index is not None:
        density, error = parameters.compute_error_map(index, pair)
        if isinstance(density, Density1D):
            layers = [make_band(density.x, 0, error, "accent", "Error", 0.4)]
        else:
            *outer, peak = (density.trace_contours(error, level) for level in ERROR_LEVELS)
            layers = [Area(rings, "accent", opacity=0.17) for rings in outer]
            layers.append(Area(peak, "accent", "Error", 0.4))
            outline = join_paths(density.find_credible_region(CREDIBLE_LEVELS[0]))
            layers.append(Line(*outline, "foreground", "Posterior, 95%", 1))
        for axis, (low, high) in enumerate(compute_contour_limits([density], limits)):
            padding = (MAX_EXTENT_FACTOR - 1) / 2 * (high - low)
            limits[axis] = max(limits[axis][0], low - padding), min(limits[axis][1], high + padding)
    return layers, [limits[0], (0, 1.1) if pair[0] == pair[1] else limits[1]]
