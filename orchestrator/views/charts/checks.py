"""Charts of the checks: calibration, and the observation against its posterior prediction."""

from itertools import groupby

import numpy as np

from lensloop.orchestrator.formatting.labels import make_text_label
from lensloop.orchestrator.plotting.chart import (
    Area,
    Axis,
    Chart,
    Layer,
    Line,
    Points,
    compute_limits,
    downsample_rows,
    get_series_colour,
    join_paths,
    make_band,
    make_integer_axis,
    make_log_axis,
)
from lensloop.orchestrator.state.reader import Prediction
from lensloop.orchestrator.views.model.run import RunViewModel

MAX_FEATURES = 1000
"""A longer data vector is downsampled, and its LARGEST_RESIDUAL_COUNT largest residuals are added."""
LARGEST_RESIDUAL_COUNT = 50
MAX_LABELLED_CURVES = 6
_UNTESTED_CAPTION = "Not tested, for lack of independent simulations."


def build_coverage_chart(view: RunViewModel, index: int) -> Chart:
    """Build the coverage curves of the fitted round `index` of `view`."""
    diagnostics = view.get_diagnostics(index)
    (levels, credible, tarp), count = diagnostics.coverage, len(diagnostics.ranks)
    error = compute_binomial_error(levels, count)
    layers: list[Layer] = [
        make_band(levels, levels - error, levels + error, "muted", "Chance, 95%"),
        Line([0, 1], [0, 1], "muted", width=0.8, dashed=True),
        Line(levels, credible, "primary", "Credible regions"),
        Line(levels, tarp, get_series_colour(0), "TARP"),
    ]
    caption = (
        f"On {count} held-out simulations near the observation. Credible regions below the diagonal are too narrow."
    )
    axes = Axis(make_text_label("Level"), (0, 1)), Axis(make_text_label("Coverage"), (0, 1))
    if not np.isfinite(credible).any():
        layers, caption = [], _UNTESTED_CAPTION
    return Chart("coverage", "Coverage", caption, *axes, layers)


def build_rank_chart(view: RunViewModel, index: int) -> Chart:
    """Build each parameter's empirical rank CDF minus the uniform one, for the fitted round `index` of `view`."""
    ranks, names = view.get_diagnostics(index).ranks, view.fits[index].axes
    levels, x_axis = np.linspace(0, 1, 51), Axis(make_text_label("Rank of the truth"), (0, 1))
    if not np.isfinite(ranks).any():
        return Chart("ranks", "Ranks", _UNTESTED_CAPTION, x_axis, x_axis, [])
    excess = np.mean(ranks.T[..., None] <= levels, axis=1) - levels
    error = compute_binomial_error(levels, len(ranks))
    labelled = np.sort(np.argsort(-abs(excess).max(1))[: len(names) if len(names) <= MAX_LABELLED_CURVES else 3])
    layers: list[Layer] = [make_band(levels, -error, error, "muted", "Chance, 95%")]
    if others := [np.column_stack([levels, curve]) for curve in np.delete(excess, labelled, 0)]:
        layers.append(Line(*join_paths(others), "muted", f"{len(others)} others", 0.6))
    for series, axis in enumerate(labelled):
        layers.append(Line(levels, excess[axis], get_series_colour(series), view.parameters.get_label(names[axis])))
    y_max = max(1.5 * error.max(), 1.1 * abs(excess).max())
    y_axis = Axis(make_text_label("Cumulative excess"), (-y_max, y_max))
    return Chart(
        "ranks", "Ranks", "A hump means a shifted posterior, and a wave a wrong width.", x_axis, y_axis, layers
    )


def build_prediction_charts(view: RunViewModel, index: int) -> list[Chart]:
    """Build a chart for each kind of summary in the fitted round `index` of `view`, then one of all residuals."""
    diagnostics, checks = view.get_diagnostics(index), view.fits[index].checks
    residuals, predicted = diagnostics.residuals, diagnostics.predicted_features
    largest = predicted[np.argsort(-abs(residuals[predicted]))[:LARGEST_RESIDUAL_COUNT]]
    features = np.union1d(downsample_rows(predicted, MAX_FEATURES), largest)
    # A built-in simulator names its features KIND/BLOCK/ENTRY, such as power/0-1/ell=300.
    prefixes = [name.split("/")[:-1] for name in view.reader.config.feature_names or [""] * len(residuals)]
    charts = []
    if diagnostics.prediction:
        for kind, group in groupby(features, lambda feature: "".join(prefixes[feature][:1])):
            blocks = groupby(group, lambda feature: "".join(prefixes[feature][1:]))
            indices = {name: np.array([*block]) for name, block in blocks}
            charts.append(_build_summary_chart(kind, indices, diagnostics.prediction))
    x_limits = compute_limits(features, margin=0.02)
    y_max = max(3.2, 1.1 * np.nanmax(abs(residuals), initial=0))
    tooltips = [f"{'/'.join(prefixes[i]) or 'Feature'} {i}: {residuals[i]:+.1f}σ" for i in features]
    size = 5 if len(features) < 200 else 3
    layers: list[Layer] = [
        make_band(x_limits, -2, 2, "primary", "2σ", 0.1),
        make_band(x_limits, -1, 1, "primary", "1σ", 0.2),
        Points(features, residuals[features], "foreground", "Observed", size=size, tooltips=tooltips),
    ]
    caption = (
        f"χ² = {checks.chi_squared:.4g}, where simulations give {checks.expected_chi_squared:.4g}. "
        "Neighbours may be correlated."
    )
    x_axis = make_integer_axis(make_text_label("Feature"), x_limits)
    y_axis = Axis(make_text_label("Residual (σ)"), (-y_max, y_max))
    return [*charts, Chart("residuals", "Residuals", caption, x_axis, y_axis, layers)]


def compute_binomial_error(levels: np.ndarray, count: int) -> np.ndarray:
    """Return the half-width of the pointwise 95% interval of a calibrated curve from `count` simulations."""
    return 1.96 * np.sqrt(levels * (1 - levels) / max(count, 1))


def _build_summary_chart(kind: str, blocks: dict[str, np.ndarray], prediction: Prediction) -> Chart:
    """Build the chart of one `kind` of summary, whose `blocks` map names to feature indices."""
    observed, mean = prediction.observed, prediction.mean
    features, low, high = np.concatenate([*blocks.values()]), mean - prediction.std, mean + prediction.std
    values, y_label = np.r_[observed[features], mean[features]], make_text_label("Value")
    if values.min() > 0 and values.max() > 30 * values.min():
        y_axis = make_log_axis(y_label, compute_limits(values, high[features], margin=0.1, log=True))
    else:
        y_axis = Axis(y_label, compute_limits(values, low[features], high[features]))
    low = np.maximum(low, y_axis.limits[0])
    rings = [make_band(block, low[block], high[block], "primary").rings[0] for block in blocks.values()]
    curves = [np.column_stack([block, mean[block]]) for block in blocks.values()]
    layers: list[Layer] = [
        Area(rings, "primary", "1σ", 0.3),
        Line(*join_paths(curves), "primary", "Predicted", 1.2),
        Points(features, observed[features], "foreground", "Observed", size=5 if len(features) < 60 else 3),
    ]
    x_axis = make_integer_axis(make_text_label("Feature"), compute_limits(features, margin=0.03))
    if "" not in blocks:
        labelled = downsample_rows(np.array([*blocks]), 6).tolist()
        ticks = {float(blocks[name].mean()): make_text_label(name) for name in labelled}
        x_axis = Axis(make_text_label("Features, by redshift bin"), x_axis.limits, ticks=ticks)
    title = f"Observed and predicted{kind and ': '}{kind}"
    return Chart(f"prediction{kind and '_'}{kind}", title, "", x_axis, y_axis, layers)
