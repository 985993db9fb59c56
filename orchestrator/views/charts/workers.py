"""The timeline of each worker's recent simulations."""

import numpy as np

from lensloop.orchestrator.formatting.labels import make_text_label
from lensloop.orchestrator.formatting.text import choose_time_unit
from lensloop.orchestrator.plotting.chart import Axis, Chart, Layer, Points, compute_limits, make_bars
from lensloop.orchestrator.state.poller import StorePoller
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.layout import Status

MAX_BARS = 400
MAX_WORKERS = 16
_BAR_STYLES = {
    Status.DONE: ("primary", "Finished"),
    Status.FAILED: ("error", "Failed"),
    Status.PENDING: ("success", "Running"),
}


def build_timeline_chart(view: RunViewModel) -> Chart:
    """Build one bar for each recent or running simulation of `view`, with one line of bars for each worker."""
    poller, now = view.poller, view.poller.poll_time
    recent, running = _select_recent_rows(poller), poller.running
    # Busy workers are sorted, so that the selection among many is stable between polls.
    workers = dict.fromkeys([*sorted(entry.worker for entry in running), *poller.worker_names[recent[::-1]].tolist()])
    positions = {worker: -index for index, worker in enumerate(sorted([*workers][:MAX_WORKERS]))}
    rows = recent[np.array([name in positions for name in poller.worker_names[recent].tolist()], bool)][-MAX_BARS:]
    running = [entry for entry in running if entry.worker in positions]
    start = np.r_[poller.start_times[rows], [entry.start_time for entry in running]]
    stop = np.r_[poller.end_times[rows], [now] * len(running)]
    y = np.array([positions[name] for name in (*poller.worker_names[rows], *(entry.worker for entry in running))])
    status = np.r_[poller.status[rows], [Status.PENDING] * len(running)]

    origin = np.min(np.r_[poller.start_times[poller.is_timed], start], initial=now)
    unit, unit_seconds = choose_time_unit(max(stop.max(initial=origin) - origin, 1))
    start, stop = (start - origin) / unit_seconds, (stop - origin) / unit_seconds
    present = [(now - origin) / unit_seconds] if view.state == "running" else []
    x_limits = compute_limits(start, stop, present, margin=0.01)
    # This is both the gap between adjacent bars and the minimum length of a bar.
    gap = (x_limits[1] - x_limits[0]) / 1000
    end = np.maximum(stop - gap, start + gap)
    layers: list[Layer] = []
    for value, (colour, name) in _BAR_STYLES.items():
        if (mask := status == value).any():
            layers.append(make_bars(start[mask], end[mask], y[mask], colour, name, 0.8))
    if (failed := np.flatnonzero(status == Status.FAILED)).size:
        tooltips = [view.parameters.format_tooltip(row) for row in rows[failed]]
        centres = (start + stop)[failed] / 2
        layers.append(Points(centres, y[failed], "foreground", marker="cross", size=5, tooltips=tooltips))

    caption = "Gaps are waits, as for a fit." if layers else "No worker has started a simulation."
    if len(rows) < poller.is_timed.sum():
        caption += f" These are the latest {len(rows):,} simulations."
    if len(positions) < len(workers):
        caption += f" {len(positions)} of {len(workers):,} workers are shown."
    ticks = {
        float(position): make_text_label(name if len(name) < 20 else f"…{name[-18:]}")
        for name, position in positions.items()
    }
    x_axis = Axis(make_text_label(f"Time since the first simulation ({unit})"), x_limits)
    y_axis = Axis(make_text_label(""), (0.4 - len(positions), 0.6), ticks=ticks)
    return Chart("timeline", "Timeline", caption, x_axis, y_axis, layers, "wide")


def _select_recent_rows(poller: StorePoller) -> np.ndarray:
    """Return the latest timed rows, by end time."""
    rows = np.flatnonzero(poller.is_timed)
    # The idle time before a resume would dominate the axis, so rows of earlier drivers are only a fallback.
    current = rows[poller.end_times[rows] >= poller.heartbeat.get("started", 0)]
    if current.size or poller.running:
        rows = current
    return rows[np.argsort(poller.end_times[rows], kind="stable")][-20 * MAX_BARS :]
