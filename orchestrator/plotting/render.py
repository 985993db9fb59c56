"""Render charts and corner plots with Matplotlib, and save figures."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.path
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.ticker import MaxNLocator, NullLocator, ScalarFormatter

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.formatting.labels import Label, coerce_label
from lensloop.orchestrator.paths import Location, prepare_output_path
from lensloop.orchestrator.plotting.chart import PALETTE, Area, Chart, Line

FILE_EXTENSIONS = (".png", ".pdf", ".svg")
_FOREGROUND, _FONT = PALETTE["foreground"][0], "STIXGeneral"
_STYLE: Any = {
    "font.family": [_FONT, "DejaVu Sans"],
    "font.size": 11,
    "mathtext.fontset": "stix",
    "text.usetex": False,
    "text.color": _FOREGROUND,
    "axes.labelcolor": _FOREGROUND,
    "axes.edgecolor": _FOREGROUND,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "axes.grid": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
}
_SIZE_INCHES = {"large": (4.6, 4.6), "small": (4.0, 3.3), "wide": (7.2, 3.3)}
_MARKERS = {"dot": "o", "ring": "o", "cross": "x", "diamond": "D"}

type _LegendEntries = dict[str | Label, Artist]


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Let a notebook display the figure without pyplot."""
        return encode_figure(self, "png")


def require_figure_format(path: Path) -> None:
    """Raise `InputError` unless the extension of `path` is one of FILE_EXTENSIONS."""
    if path.suffix.lower() not in FILE_EXTENSIONS:
        raise InputError(f"{path}: the file name of a plot must end in {', '.join(FILE_EXTENSIONS)}")


def encode_figure(figure: Figure, file_format: str, **options: Any) -> bytes:
    """Return `figure` as the content of a file in `file_format`, such as "png". `options` go to `savefig`."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure.savefig(buffer, format=file_format, dpi=150, bbox_inches="tight", **options)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Location) -> None:
    """Save `figure` at `path`, whose extension selects the format."""
    require_figure_format(Path(path))
    content = encode_figure(figure, Path(path).suffix[1:].lower())
    with prepare_output_path(path) as file:
        file.write_bytes(content)


@matplotlib.rc_context(_STYLE)
def draw_chart(chart: Chart) -> Figure:
    """Draw `chart` without its title, which a paper puts in the caption."""
    figure = _NotebookFigure(_SIZE_INCHES[chart.size], layout="constrained")
    entries = _draw_on_axes(figure.add_subplot(), chart)
    _add_legend(figure, entries, loc="outside upper center", ncols=3 if len(entries) != 4 else 2, fontsize=9)
    return figure


@matplotlib.rc_context(_STYLE)
def draw_panels(charts: Sequence[Chart]) -> Figure:
    """Draw `charts` side by side. A panel whose y ticks are those of the previous one does not repeat their labels."""
    row_count = max(len(chart.y.ticks or ()) for chart in charts)
    height_inches = max(1.0 + 0.28 * row_count, 0 if all(chart.y.ticks for chart in charts) else 3.3)
    figure = _NotebookFigure((1.2 + 2.6 * len(charts), height_inches), layout="constrained")
    entries: _LegendEntries = {}
    for index, (axes, chart) in enumerate(zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True)):
        entries |= _draw_on_axes(axes, chart)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
        axes.tick_params(labelleft=not (index and chart.y.ticks and chart.y.ticks == charts[index - 1].y.ticks))
    _add_legend(figure, entries, loc="outside upper center", ncols=4, fontsize=9)
    return figure


@matplotlib.rc_context(_STYLE)
def draw_corner(
    panels: Mapping[tuple[int, int], Chart], titles: Sequence[Label], heading: str = "", *, is_compact: bool = False
) -> Figure:
    """Draw a corner plot.

    Args:
        panels: The chart at each (row, column) of the lower triangle. Marginals are on the diagonal, and the
            other charts must use their x limits.
        titles: The title above each marginal. It may be shorter than the diagonal.
        heading: The figure's title.
        is_compact: Make three parameters fit a phone's screen, with labels of the usual size.
    """
    count, margin_inches = 1 + max(row for row, _ in panels), 0.7
    side_inches = (3.1 if is_compact else max(1.15 * count, min(2.2 * count, 6.6), 3.2)) + 2 * margin_inches
    figure, margin = _NotebookFigure((side_inches, side_inches)), margin_inches / side_inches
    grid = figure.add_gridspec(
        count, count, left=margin, bottom=margin, right=1 - margin, top=1 - margin, wspace=0.06, hspace=0.06
    )
    entries: _LegendEntries = {}
    for (row, column), chart in sorted(panels.items()):
        axes = figure.add_subplot(grid[row, column])
        entries |= _draw_on_axes(axes, chart)
        for axis, is_outer in ((axes.xaxis, row == count - 1), (axes.yaxis, column == 0 < row)):
            if axis is axes.xaxis or row > column:
                # A tick label at a panel's edge would overlap that of the adjacent panel.
                low, high = np.linspace(*axis.get_view_interval(), 15)[[1, -2]]
                ticks = MaxNLocator(4, steps=[1, 2, 4, 5, 10]).tick_values(low, high)
                axis.set_ticks([tick for tick in ticks if low <= tick <= high])
            axis.label.set(visible=is_outer, fontsize=13)
            axis.set_tick_params(label1On=is_outer, labelsize=9)
        axes.tick_params("x", labelrotation=45 * (count > 4 or is_compact))
        if row == column < len(titles):
            axes.set_title(f"{chart.x.label.mathtext}\n{titles[row].mathtext}", fontsize=10, y=1)
    figure.align_labels()
    if len(entries) > 1:
        location = "upper left" if count == 1 else "upper right"
        _add_legend(figure, entries, bbox_to_anchor=(1 - margin, 1 - margin), fontsize=11 + count / 3, loc=location)
    if heading:
        figure.suptitle(coerce_label(heading).mathtext, y=1 - margin / 4, va="bottom")
    return figure


def _add_legend(figure: Figure, entries: _LegendEntries, **options: Any) -> None:
    if entries:
        figure.legend(
            [*entries.values()], [coerce_label(name).mathtext for name in entries], handlelength=1.5, **options
        )


def _draw_on_axes(axes: Axes, chart: Chart) -> _LegendEntries:
    """Return the artist of each layer that has a name."""
    entries: _LegendEntries = {}
    for index, layer in enumerate(chart.layers):
        style: dict[str, Any] = {"color": PALETTE[layer.colour][0], "zorder": 1 + index / len(chart.layers)}
        artist: Artist
        if isinstance(layer, Area):
            rings = (matplotlib.path.Path(ring, closed=True) for ring in layer.rings)
            outline = matplotlib.path.Path.make_compound_path(*rings)
            artist = axes.add_artist(PathPatch(outline, alpha=layer.opacity, linewidth=0, **style))
        elif isinstance(layer, Line):
            (artist,) = axes.plot(layer.x, layer.y, "--" if layer.dashed else "-", lw=0.8 * layer.width, **style)
        else:
            style |= {"markersize": 0.65 * layer.size, "markeredgewidth": 0.9 * (layer.marker != "dot")}
            fill = "none" if layer.marker == "ring" else "full"
            (artist,) = axes.plot(layer.x, layer.y, _MARKERS[layer.marker], fillstyle=fill, **style)
        if layer.name:
            entries[layer.name] = artist
    axes.set(xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear")
    axes.set(xlim=chart.x.limits, ylim=chart.y.limits)
    axes.tick_params(direction="in", colors=_FOREGROUND, labelfontfamily=_FONT, labelsize=10)
    for axis, spec in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_label_text(spec.label.mathtext)
        axis.set_minor_locator(NullLocator())
        if spec.ticks is not None:
            axis.set_ticks([*spec.ticks], [label.mathtext for label in spec.ticks.values()])
        elif not spec.log and not 1e-3 < max(map(abs, spec.limits)) < 1e5:
            # Only a power of ten needs mathtext, whose parser takes a third of a figure's time if every tick uses it.
            axis.set_major_formatter(ScalarFormatter(useMathText=True))
    return entries
