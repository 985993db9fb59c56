"""Charts of the ensemble's losses, stacking weights and hyperparameter trials."""

import numpy as np

from lensloop.orchestrator.formatting.labels import make_text_label
from lensloop.orchestrator.plotting.chart import (
    Axis,
    Chart,
    Layer,
    Line,
    Points,
    compute_limits,
    get_series_colour,
    make_band,
    make_integer_axis,
)
from lensloop.orchestrator.views.model.run import RunViewModel


def build_loss_chart(view: RunViewModel, index: int) -> Chart:
    """Build each member's validation loss, relative to its first checkpoint, in the fitted round `index` of `view`."""
    losses = view.get_diagnostics(index).losses.astype(float)
    changes, checkpoints = losses - losses[:, :1], np.arange(losses.shape[1])
    layers: list[Layer] = [
        Line(checkpoints, curve, get_series_colour(member), name)
        for member, (name, curve) in enumerate(zip(view.list_member_names(index), changes, strict=True))
        if np.isfinite(curve[1:]).any()
    ]
    # Training discards a divergent checkpoint, so its loss must not set the scale.
    y_limits = compute_limits(np.minimum(changes, max(-np.nanmin(changes, initial=0), 0.5)), changes[:, :2])
    caption = "Each network starts from the regression, and keeps its best checkpoint."
    if not layers:
        caption = "No network was trained, since the regression's residuals need no correction."
    caption += f" The compressor is “{view.fits[index].compressor}”."
    x_axis = make_integer_axis(make_text_label("Checkpoint"), (0, max(checkpoints[-1], 1)))
    y_axis = Axis(make_text_label("Change in held-out loss"), y_limits)
    return Chart("losses", "Training losses", caption, x_axis, y_axis, layers)


def build_weight_chart(view: RunViewModel, index: int) -> Chart:
    """Build the stacking weights of the fitted rounds of `view` up to `index`."""
    rounds = view.get_history(index).rounds
    weights = np.array([[member.weight for member in view.fits[number].members] for number in rounds])
    cumulative, x = np.repeat(weights.cumsum(1), 2, 0).T, (np.array(rounds)[:, None] + [-0.5, 0.5]).ravel()
    layers: list[Layer] = [
        make_band(x, cumulative[member - 1] if member else 0, cumulative[member], get_series_colour(member), name, 0.7)
        for member, name in enumerate(view.list_member_names(index))
    ]
    axes = make_integer_axis(make_text_label("Round"), (x[0], x[-1])), Axis(make_text_label("Weight"), (0, 1))
    return Chart("weights", "Stacking weights", "Each member's share of the posterior.", *axes, layers)


def build_trial_chart(view: RunViewModel, index: int) -> Chart:
    """Build the gain of each hyperparameter trial up to the fitted round `index` of `view`."""
    trials = view.fits[index].trials
    numbers, gains = np.array([trial.number for trial in trials]), np.array([trial.gain for trial in trials])
    tooltips = [", ".join(f"{name} {value:.3g}" for name, value in trial.hyperparameters.items()) for trial in trials]
    x_limits = compute_limits(numbers)
    layers: list[Layer] = [
        Line(x_limits, [0, 0], "muted", "Settings in use", 1, dashed=True),
        Points(numbers, gains, "primary", "Trials", tooltips=tooltips),
    ]
    caption = "Each is scored against the settings then in use, which it replaces if it is clearly better."
    if not trials:
        layers, caption = [], "None so far. They are run where simulations are costly, or as learner.trials asks."
    x_axis = make_integer_axis(make_text_label("Trial"), x_limits)
    y_axis = Axis(make_text_label("Held-out gain (nats)"), compute_limits(gains, 0, margin=0.1))
    return Chart("trials", "Optuna's trials", caption, x_axis, y_axis, layers)
