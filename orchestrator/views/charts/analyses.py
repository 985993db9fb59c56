"""Charts of named analyses and of validations. Each function returns the panels of one figure."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lensloop.orchestrator.formatting.labels import Label, make_text_label
from lensloop.orchestrator.plotting.chart import (
    Axis,
    Chart,
    Layer,
    Line,
    Points,
    compute_limits,
    get_series_colour,
    join_paths,
    make_band,
)
from lensloop.orchestrator.state.analyses import BASELINE, ValidationRecord
from lensloop.orchestrator.views.charts.checks import MAX_LABELLED_CURVES, compute_binomial_error

SHIFT_GUIDE_SIGMA = 0.3
"""The shift below which DES Y3 accepts a scale cut, drawn as a band."""


def build_whisker_charts(
    summary: Mapping[str, Any], names: Sequence[str], get_label: Callable[[str], Label]
) -> list[Chart]:
    """Build each analysis's median and 68% interval; for a blind store, its mean and σ in the baseline's units.

    Args:
        summary: The object that `analyse --json` prints.
        names: One parameter for each panel.
        get_label: Labels a parameter.
    """
    analyses, charts = summary["analyses"], []
    for name in names:
        intervals = {title: _get_interval(analysis, name) for title, analysis in analyses.items()}
        label = get_label(name).append_text("shift (σ)") if summary["blind"] else get_label(name)
        rows = [make_text_label(title + " *" * (not each["publishable"])) for title, each in analyses.items()]
        low, _, high = intervals[BASELINE]
        charts.append(_build_interval_chart(label, rows, np.array([*intervals.values()]), (low, high)))
    return charts


def build_validation_charts(record: ValidationRecord, get_label: Callable[[str], Label]) -> list[Chart]:
    """Build the coverage, bias and shift of a validation; or, if it has none of these, its posterior means.

    Args:
        record: The validation.
        get_label: Labels a parameter.
    """
    summary, charts = record.summary, []
    names, interest = summary["parameters"], summary["parameters_of_interest"][:MAX_LABELLED_CURVES]
    if "coverage" in summary:
        ranks = record.ranks[np.isfinite(record.ranks).all(1)]
        levels = np.linspace(0, 1, 51)
        error = compute_binomial_error(levels, len(ranks))
        layers: list[Layer] = [make_band(levels, levels - error, levels + error, "muted", "Chance, 95%")]
        for series, name in enumerate(interest):
            coverage = np.mean(abs(2 * ranks[:, names.index(name), None] - 1) <= levels + 1e-9, axis=0)
            layers.append(Line(levels, coverage, get_series_colour(series), get_label(name)))
        axes = Axis(make_text_label("Level"), (0, 1)), Axis(make_text_label("Coverage"), (0, 1))
        charts.append(Chart("coverage", "", "", *axes, layers))
    for key in ("bias", "shift"):
        if key in summary:
            values, errors = np.array([[summary[key][n]["sigma"], summary[key][n]["error"] or 0] for n in names]).T
            intervals = np.column_stack([values - errors, values, values + errors])
            label, guide = make_text_label(f"{key.capitalize()} (σ)"), (-SHIFT_GUIDE_SIGMA, SHIFT_GUIDE_SIGMA)
            charts.append(_build_interval_chart(label, [*map(get_label, names)], intervals, guide))
    if not charts and record.means is not None:
        pair = interest[0], interest[:2][-1]
        x, y = (record.means[:, names.index(name)] for name in pair)
        axes = Axis(get_label(pair[0]), compute_limits(x)), Axis(get_label(pair[1]), compute_limits(y))
        charts.append(Chart("means", "", "", *axes, [Points(x, y, "primary", "Posterior means", size=4)]))
    return charts


def _get_interval(analysis: Mapping[str, Any], name: str) -> Sequence[float]:
    if name not in analysis["shift"]:
        return [np.nan] * 3
    if analysis["posterior"]:
        return analysis["posterior"][name]["quantiles"][1:4]
    return [analysis["shift"][name] + sign * analysis["width_ratio"][name] for sign in (-1, 0, 1)]


def _build_interval_chart(
    label: Label, rows: Sequence[Label], intervals: np.ndarray, band: tuple[float, float]
) -> Chart:
    """Draw `intervals`, (row, 3) of low, centre and high, from the top down, over the vertical `band`."""
    heights, y_limits = -np.arange(len(rows), dtype=float), (0.3 - len(rows), 0.7)
    (low, high), (bottom, top) = band, y_limits
    whiskers = [np.column_stack([interval[[0, 2]], [y, y]]) for interval, y in zip(intervals, heights, strict=True)]
    layers: list[Layer] = [
        make_band([low, high], bottom, top, "primary", opacity=0.15),
        Line(*join_paths(whiskers), "foreground"),
        Points(intervals[:, 1], heights, "foreground", size=7),
    ]
    y_axis = Axis(make_text_label(""), y_limits, ticks=dict(zip(heights.tolist(), rows, strict=True)))
    return Chart("intervals", "", "", Axis(label, compute_limits(intervals, band, margin=0.12)), y_axis, layers)
