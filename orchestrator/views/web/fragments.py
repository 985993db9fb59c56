"""The page as content-addressed fragments. A browser fetches and redraws only those whose digest has changed."""

import hashlib
import html
import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import to_json

from lensloop.learners.checks.verdict import format_verdict
from lensloop.orchestrator.formatting.status_text import BLIND_NOTICE
from lensloop.orchestrator.formatting.text import (
    escape_control_characters,
    format_duration,
    format_single_line,
    format_timestamp,
)
from lensloop.orchestrator.plotting.chart import Area, Axis, Chart, Layer, Line, join_paths
from lensloop.orchestrator.views.charts import build_live_charts, build_static_charts
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.parameters import Pair
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.table import build_constraint_table

MAX_FAILURE_GROUPS = 30
MAX_FAILURE_ROWS = 300
"""Divided equally among the groups."""


def _format_code_spans(message: str) -> str:
    """Escape `message`, and set its parts between backticks as code."""
    return re.sub("`(.*?)`", r"<code>\1</code>", html.escape(format_single_line(message)))


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("lensloop.orchestrator.views.web", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= {
    "escape_controls": escape_control_characters,
    "format_code_spans": _format_code_spans,
    "format_count": "{:,}".format,
    "format_duration": format_duration,
    "format_single_line": format_single_line,
    "format_timestamp": format_timestamp,
}
templates.globals |= {"text": text, "format_check_lines": format_verdict}


@dataclass(frozen=True)
class Fragment:
    name: str
    css_class: str
    html: str
    plot: dict[str, Any] | None = None
    """The chart, as charts.js takes it."""

    @cached_property
    def json(self) -> bytes:
        return to_json([self.name, self.css_class, self.html, self.plot], inf_nan_mode="null")

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.json, digest_size=6).hexdigest()


type Sections = dict[str, list[Fragment]]
"""The fragments of each slot of page.html."""


def build_sections(view: RunViewModel, index: int, pair: Pair) -> Sections:
    """Build the page's fragments.

    Args:
        view: The run.
        index: The round's index.
        pair: The parameters to plot.
    """
    sections = {name: list(items) for name, items in _build_static_sections(view, view.revision, index, pair).items()}
    for name, charts in build_live_charts(view, index, pair).items():
        sections.setdefault(name, []).extend(map(_build_chart_fragment, charts))
    sections["status"] = [_build_text_fragment("status", view)]
    sections["round"] = [_build_text_fragment("round", view, index)]
    if groups := view.poller.list_failure_groups():
        listed, omitted_count = groups[:MAX_FAILURE_GROUPS], max(len(groups) - MAX_FAILURE_GROUPS, 0)
        max_rows = MAX_FAILURE_ROWS // len(listed)
        sections["workers"].append(_build_text_fragment("failures", view, listed, omitted_count, max_rows))
    if index in view.fits:
        sections["verdicts"] = [_build_text_fragment("verdicts", view, index)]
    return sections


@lru_cache(64)
def _build_static_sections(view: RunViewModel, _revision: object, index: int, pair: Pair) -> Sections:
    """Build the fragments that depend only on a stored round. `_revision` is part of the cache key."""
    if index not in view.fits:
        return {"posterior": [_build_text_fragment("no_posterior", view, index)]}
    charts = build_static_charts(view, index, pair)
    sections = {name: [*map(_build_chart_fragment, items)] for name, items in charts.items()}
    if view.reader.is_blind:
        return sections | {"constraints": [Fragment("blind", "notice", html.escape(BLIND_NOTICE))]}
    return sections | {"constraints": [_build_text_fragment("constraints", build_constraint_table(view, index))]}


def _build_text_fragment(name: str, *arguments: Any) -> Fragment:
    return Fragment(name, name, _call_macro(name, *arguments))


def _call_macro(name: str, *arguments: Any) -> str:
    """Call the macro `render_NAME` of fragments.html."""
    return str(getattr(templates.get_template("fragments.html").module, f"render_{name}")(*arguments))


def _build_chart_fragment(chart: Chart) -> Fragment:
    layers = [_encode_layer(layer, chart) for layer in chart.layers]
    plot = {"x": _encode_axis(chart.x), "y": _encode_axis(chart.y), "layers": layers} if layers else None
    return Fragment(chart.name, f"card {chart.size}", _call_macro("caption", chart), plot)


def _encode_axis(axis: Axis) -> dict[str, Any]:
    ticks = None if axis.ticks is None else [[float(value), label.html] for value, label in axis.ticks.items()]
    return {
        "label": axis.label.html,
        "limits": [*map(float, axis.limits)],
        "extent": axis.extent,
        "log": axis.log,
        "ticks": ticks,
    }


def _encode_layer(layer: Layer, chart: Chart) -> dict[str, Any]:
    x, y = join_paths(layer.rings) if isinstance(layer, Area) else (layer.x, layer.y)
    common = {"x": _round_coordinates(x, chart.x), "y": _round_coordinates(y, chart.y), "colour": layer.colour}
    if isinstance(layer, Area):
        return common | {"kind": "area", "opacity": layer.opacity}
    if isinstance(layer, Line):
        return common | {"kind": "line", "width": layer.width, "dashed": layer.dashed}
    tooltips = [html.escape(format_single_line(tooltip, 120), quote=False) for tooltip in layer.tooltips]
    return common | {"kind": layer.marker, "size": layer.size, "tooltips": tooltips}


def _round_coordinates(values: ArrayLike, axis: Axis) -> list[float]:
    """Round to well under a pixel, even after a zoom. Full precision would triple the size of a report."""
    low, high = axis.limits
    resolution = 1e-3 * low if axis.log else 2e-4 * (high - low)
    return np.round(np.asarray(values, float), -math.floor(math.log10(resolution))).tolist()
