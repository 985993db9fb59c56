"""A chart as data, which the page and Matplotlib both render."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lensloop.orchestrator.formatting.labels import Label, make_text_label, make_tick_label

type Marker = Literal["dot", "ring", "cross", "diamond"]
type Range = tuple[float, float]

PALETTE = {
    "foreground": ("#1b2330", "#e6eaf0"),
    "muted": ("#667085", "#98a2b3"),
    "primary": ("#1f6fc4", "#5aa9f5"),
    "accent": ("#e8890c", "#f0a02e"),
    "success": ("#0a8754", "#3ecf8e"),
    "error": ("#d1242f", "#ff6b72"),
    "series0": ("#d55e00", "#ff9552"),
    "series1": ("#009e73", "#3ed6a8"),
    "series2": ("#b8489a", "#ec93d0"),
    "series3": ("#a88300", "#e9cf55"),
    "series4": ("#6f55c9", "#b3a1ff"),
    "series5": ("#5d6b7a", "#b4bfcc"),
}
"""Each colour in the light theme and in the dark theme. The keys are also CSS custom properties."""


@dataclass(frozen=True)
class Line:
    """A polyline. NaN separates its segments."""

    x: ArrayLike
    y: ArrayLike
    colour: str
    """A key of PALETTE."""
    name: str | Label = ""
    """The legend entry. A layer with an empty name has none."""
    width: float = 1.6
    dashed: bool = False


@dataclass(frozen=True)
class Area:
    """A filled polygon."""

    rings: Sequence[np.ndarray]
    """Closed, each (point, 2). Holes have the opposite winding order."""
    colour: str
    name: str | Label = ""
    opacity: float = 0.25


@dataclass(frozen=True)
class Points:
    """A scatter plot."""

    x: ArrayLike
    y: ArrayLike
    colour: str
    name: str | Label = ""
    marker: Marker = "dot"
    size: float = 6
    """In pixels."""
    tooltips: Sequence[str] = ()


type Layer = Line | Area | Points


@dataclass(frozen=True)
class Axis:
    label: Label
    limits: Range
    log: bool = False
    ticks: dict[float, Label] | None = None
    """None lets the renderer choose."""
    extent: Range | None = None
    """The prior's range, to which the page can zoom out."""


@dataclass(frozen=True)
class Chart:
    name: str
    """The key for `Run.figure`, and the stem of the file name."""
    title: str | Label
    caption: str
    x: Axis
    y: Axis
    layers: list[Layer] = field(repr=False)
    size: Literal["large", "small", "wide"] = "small"


def get_series_colour(index: int) -> str:
    """Return the key in PALETTE for data series `index`. The colours repeat cyclically."""
    return f"series{index % sum(name.startswith('series') for name in PALETTE)}"


def make_log_axis(label: Label, limits: Range) -> Axis:
    """Make a logarithmic axis with `label`, and at most six round ticks within the positive `limits`."""
    low, high = limits
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for mantissas in (range(1, 10), (1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        ticks = [(m, exponent) for exponent in exponents for m in mantissas if low <= m * 10.0**exponent <= high]
        if len(ticks) <= 5:
            break
    ticks = ticks[:: math.ceil(len(ticks) / 6) or 1]
    return Axis(
        label, limits, True, {m * 10.0**exponent: make_tick_label(m, exponent) for m, exponent in ticks} or None
    )


def make_integer_axis(label: Label, limits: Range) -> Axis:
    """Make a linear axis with `label`, and at most six integer ticks within `limits`."""
    low, high = limits
    step = next(step for exponent in count() for m in (1, 2, 5) if (step := m * 10**exponent) * 6 > high - low)
    ticks = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    return Axis(label, limits, ticks={tick: make_text_label(f"{tick:,}") for tick in ticks})


def make_band(x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str, name: str = "", opacity: float = 0.2) -> Area:
    """Make the area between two curves.

    Args:
        x: The abscissae, (point,).
        low: The lower curve, broadcast against `x`.
        high: The upper curve, broadcast against `x`.
        colour: A key of PALETTE.
        name: The legend entry.
        opacity: From 0 to 1.
    """
    x, low, high = np.broadcast_arrays(x, low, high)
    return Area([np.column_stack([np.r_[x, x[::-1], x[:1]], np.r_[low, high[::-1], low[:1]]])], colour, name, opacity)


def make_bars(start: ArrayLike, stop: ArrayLike, y: ArrayLike, colour: str, name: str, opacity: float) -> Area:
    """Make horizontal bars.

    Args:
        start: The left ends, (bar,).
        stop: The right ends, (bar,).
        y: The vertical centres, (bar,). Bars that are 1 apart do not overlap.
        colour: A key of PALETTE.
        name: The legend entry.
        opacity: From 0 to 1.
    """
    start, stop, y = np.broadcast_arrays(*map(np.atleast_1d, (start, stop, y)))
    corners = np.column_stack([start, stop, stop, start, start]), y[:, None] + 0.36 * np.array([-1, -1, 1, 1, -1])
    return Area(list(np.stack(corners, -1)), colour, name, opacity)


def join_paths(paths: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `paths`, each (point, 2), with NaN between them. Returns x and y."""
    separator = np.full((1, 2), np.nan)
    points = np.concatenate([separator, *(part for path in paths for part in (path, separator))])[1:-1]
    return points[:, 0], points[:, 1]


def downsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Select at most `max_count` of `rows`. The stride is a power of two, so appending rows seldom changes it."""
    return rows[:: 2 ** max(math.ceil(math.log2(max(len(rows), 1) / max_count)), 0)]


def compute_limits(*values: ArrayLike, margin: float = 0.06, log: bool = False) -> Range:
    """Compute axis limits that contain every finite value.

    Args:
        *values: Arrays of any shape.
        margin: The padding on each side, as a fraction of the range.
        log: Whether the axis is logarithmic. Values that are not positive are then ignored.
    """
    data = np.concatenate([np.ravel(part) for part in values]).astype(float)
    data = np.log(data[np.isfinite(data) & (data > 0)]) if log else data[np.isfinite(data)]
    low, high = (data.min(), data.max()) if data.size else (0.0, 1.0)
    padding = margin * (high - low) or (0.3 if log else 0.1 * abs(high) or 1.0)
    low, high = low - padding, high + padding
    return (math.exp(low), math.exp(high)) if log else (float(low), float(high))
