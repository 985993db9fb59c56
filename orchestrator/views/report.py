"""`lensloop report`: a run as one self-contained page, with figures and a table for a paper."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location, prepare_output_path
from lensloop.orchestrator.plotting.chart import PALETTE
from lensloop.orchestrator.plotting.render import draw_chart, encode_figure, save_figure
from lensloop.orchestrator.views.analyses import AnalysisSection, iter_stored_sections
from lensloop.orchestrator.views.figures import collect_charts, draw_posterior_corner, select_corner_names
from lensloop.orchestrator.views.model.overlays import ChainSources, assign_titles
from lensloop.orchestrator.views.model.parameters import Pair
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.table import format_latex_table, format_tabular
from lensloop.orchestrator.views.web.fragments import Sections, build_sections
from lensloop.orchestrator.views.web.page import build_frame, render_page
from lensloop.storage.chains.names import resolve_quantity
from lensloop.storage.reader import Store

MAX_REPLAYED_ROUNDS = 24
COMPACT_CORNER_PARAMETERS = 3


def report(
    store: Location,
    out: Location,
    *,
    figures: Location | None = None,
    params: Sequence[str] | None = None,
    overlay: ChainSources = (),
    tension: ChainSources = (),
    components: bool = False,
    burn_in: float | None = None,
) -> None:
    """Write a run as one HTML page.

    Args:
        store: The store's path or URL.
        out: The page's path, which ends in .html.
        figures: A directory for each figure as PDF, and the table as LaTeX.
        params: The parameters of the corner plot, the tension and the components.
        overlay: Chains or stores to draw with the posterior.
        tension: Chains or stores to draw, and to measure the parameter shift against.
        components: Add the combinations of parameters that the posterior constrains.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
    """
    view, tension_sources = RunViewModel(Store(store), is_snapshot=True), assign_titles(tension)
    index = view.latest_round
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: the file name of a report must end in .html; for PDF, use --figures DIRECTORY")
    names = select_corner_names(view, params)
    if overlay or tension_sources or components:
        if index not in view.fits:
            raise InputError(f"{view.location} has no posterior yet; omit --overlay, --tension and --components")
        view.reader.require_unblinded()
    for output in (out, *([Path(figures, "file")] if figures else ())):
        with prepare_output_path(output):
            pass  # An invalid directory must fail before any flow is trained.
    view.add_overlays(assign_titles(overlay) | tension_sources, burn_in)
    analyses = list(iter_stored_sections(view, params and names))
    analyses += _run_analyses(view, tension_sources, components, params and names, burn_in)
    corner = draw_posterior_corner(view, index, names) if index in view.fits and not view.reader.is_blind else None
    latex = format_latex_table(view, index) if corner else ""

    leading_names = (names if params else view.parameters.select_leading_names(COMPACT_CORNER_PARAMETERS))[
        :COMPACT_CORNER_PARAMETERS
    ]
    compact_corner = corner and draw_posterior_corner(view, index, leading_names, is_compact=True)
    context = {
        "names": [name for name in view.parameters.names if name in names],
        "corner": corner and _encode_themed_svg(corner),
        "compact_corner": compact_corner and _encode_themed_svg(compact_corner),
        "is_compact_complete": len(names) <= COMPACT_CORNER_PARAMETERS,
        "analyses": [(item, base64.b64encode(_encode_svg(item.figure)).decode()) for item in analyses],
        "texts": [("The constraints as LaTeX", latex)],
    }
    html = render_page(view, [*_build_frames(view, names, view.resolve_pair(params))], context)
    with prepare_output_path(out) as path:
        path.write_text(html, "utf-8")
    if figures:
        for name, chart in collect_charts(view, index, params).items():
            save_figure(draw_chart(chart), Path(figures, f"{name}.pdf"))
        for item in analyses:
            save_figure(item.figure, Path(figures, f"{item.file_stem}.pdf"))
            if item.table:
                with prepare_output_path(Path(figures, f"{item.file_stem}.tex")) as path:
                    path.write_text(format_tabular(item.table, item.lines), "utf-8")
        if corner:
            save_figure(corner, Path(figures, "corner.pdf"))
            with prepare_output_path(Path(figures, "constraints.tex")) as path:
                path.write_text(latex, "utf-8")


def _build_frames(
    view: RunViewModel, names: Sequence[str], first_pair: Pair
) -> Iterator[tuple[dict[str, Any], Sections]]:
    """Yield geometrically spaced rounds for `first_pair` and the default pairs, and the latest round for the rest."""
    latest = view.latest_round
    replayed_pairs = [first_pair, *(pair for pair in view.parameters.default_pairs if set(pair) <= set(names))]
    spaced = np.geomspace(1, latest + 1, MAX_REPLAYED_ROUNDS).round().astype(int) - 1
    rounds = sorted({*spaced.tolist()}) if latest >= MAX_REPLAYED_ROUNDS else [*range(latest + 1)]
    for index in reversed(rounds):
        other_pairs = combinations_with_replacement(names, 2) if index == latest else ()
        pairs: dict[frozenset[str], Pair] = {}
        for pair in (*replayed_pairs, *other_pairs):
            pairs.setdefault(frozenset(pair), pair)  # The page transposes a pair's charts for the other order.
        for pair in pairs.values():
            sections = build_sections(view, index, pair)
            yield build_frame(view, index, pair, sections, rounds if pair in replayed_pairs else [index]), sections


def _run_analyses(
    view: RunViewModel,
    tension_sources: Mapping[str, Any],
    include_components: bool,
    names: Sequence[str] | None,
    burn_in: float | None,
) -> Iterator[AnalysisSection]:
    if not tension_sources and not include_components:
        return
    # Deferred so that a plain report does not load the tension statistics.
    from lensloop.orchestrator.interpret.components import components
    from lensloop.orchestrator.interpret.tension import tension

    quantities = {resolve_quantity(name): name for name in names or ()}
    if names and {"Ωm", "σ8"} <= quantities.keys():  # S8 is a function of these two.
        names = [name for name in names if name != quantities.get("S8")]
    for number, (title, source) in enumerate(tension_sources.items(), 1):
        shift = tension(view.location, source, names, burn_in=burn_in)
        yield AnalysisSection(
            f"tension_{number}", f"Tension with {title}", [*shift.lines(), *shift.warnings], shift.figure()
        )
    if include_components:
        result = components(view.location, params=names)
        yield AnalysisSection("components", "Components", [*result.lines(), *result.warnings], result.figure())


def _encode_svg(figure: Figure) -> bytes:
    return encode_figure(figure, "svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _encode_themed_svg(figure: Figure) -> str:
    """Return an SVG element whose palette colours are the page's CSS variables, so that it follows the theme."""
    svg = _encode_svg(figure).decode()
    for name, (light, _) in PALETTE.items():
        svg = svg.replace(f": {light}", f": var(--{name})")
    return svg[svg.index("<svg") :]
