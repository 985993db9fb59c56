"""Charts of the error and the constraints against the number of simulations."""

import re

import numpy as np

from lensloop.orchestrator.formatting.labels import make_text_label
from lensloop.orchestrator.plotting.chart import (
    Axis,
    Chart,
    Layer,
    Line,
    Points,
    compute_limits,
    make_band,
    make_log_axis,
)
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.text import format_convergence_forecast

MAX_FORECAST_FACTOR = 30
"""The forecast is drawn up to this multiple of the present simulation count."""


def build_error_chart(view: RunViewModel, index: int) -> Chart:
    """Build the error of the fitted rounds of `view` up to `index`, with its target and its forecast."""
    rounds, counts, errors = view.get_history(index)
    layers: list[Layer] = []
    future_counts, predicted, target = counts[-1:], errors[-1:], view.target_error
    if forecast := view.forecast_convergence(index):
        factor = np.clip(1.5 * forecast.required_counts[1] / forecast.simulation_count, 2, MAX_FORECAST_FACTOR)
        future_counts = forecast.simulation_count * np.geomspace(1, factor, 12)
        low, median, high = predicted = forecast.predict_error(future_counts)
        layers = [make_band(future_counts, low, high, "accent"), Line(future_counts, median, "accent", "Forecast, 68%")]
    x_limits = compute_limits(counts, future_counts, log=True)
    y_limits = compute_limits(errors, predicted, target / 2, target, margin=0.12, log=True)
    tooltips = [f"Round {number}: {value:.2f}σ" for number, value in zip(rounds, errors, strict=True)]
    layers += [
        Line(x_limits, [target] * 2, "success", "Aim", 1.2, dashed=True),
        Line(counts, errors, "primary"),
        Points(counts, errors, "primary", "Rounds", size=6 if len(rounds) < 30 else 3, tooltips=tooltips),
    ]
    caption = f"{format_convergence_forecast(view, index).capitalize()}."
    caption += " The error is how far unlimited simulations would move the parameters of interest."
    x_axis = make_log_axis(make_text_label("Simulations"), x_limits)
    y_axis = make_log_axis(make_text_label("Error (σ)"), y_limits)
    return Chart("convergence", "Error of the posterior", caption, x_axis, y_axis, layers)


def build_history_chart(view: RunViewModel, index: int, name: str) -> Chart:
    """Build one parameter's median and its 68% and 95% intervals, by round.

    Args:
        view: The run.
        index: The last round to include.
        name: The parameter.
    """
    parameters, (rounds, counts, _) = view.parameters, view.get_history(index)
    quantiles = np.array([view.reader.get_constraints(number)[name]["quantiles"] for number in rounds]).T
    # Rounds that span no range of counts are drawn as a short bar.
    has_range = counts[-1] > counts[0]
    x = counts if has_range else counts[0] * np.geomspace(0.9, 1.1, len(rounds) + 1)
    low_95, low_68, median, high_68, high_95 = quantiles[:, np.minimum(np.arange(len(x)), len(rounds) - 1)]
    x_limits = compute_limits(x, margin=0.005 if has_range else 2, log=True)
    layers: list[Layer] = [
        make_band(x, low_95, high_95, "primary", "95%", 0.15),
        make_band(x, low_68, high_68, "primary", "68%", 0.3),
        Line(x, median, "primary", "Median"),
    ]
    if truth := [parameters.truth[name]] if parameters.truth else []:
        layers.append(Line(x_limits, truth * 2, "foreground", "Truth", 0.8, dashed=True))
    label = parameters.get_label(name)
    axes = make_log_axis(make_text_label("Simulations"), x_limits), Axis(label, compute_limits(low_95, high_95, truth))
    # The chart's name must be safe as a file name.
    suffix = name if re.fullmatch(r"\w{1,50}", name) else str(parameters.names.index(name) + 1)
    return Chart(f"history_{suffix}", label.append_text("by round"), "", *axes, layers)
