"""A run's corner plot and charts as Matplotlib figures."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.formatting.labels import make_constraint_label
from lensloop.orchestrator.plotting.chart import Chart
from lensloop.orchestrator.plotting.render import draw_chart, draw_corner
from lensloop.orchestrator.views.analyses import iter_stored_sections
from lensloop.orchestrator.views.charts import build_live_charts, build_static_charts
from lensloop.orchestrator.views.charts.posterior import build_posterior_chart
from lensloop.orchestrator.views.model.overlays import ChainSources
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.reader import Store

MAX_CORNER_PARAMETERS = 12
"""This limit applies unless the user names the parameters."""


def select_corner_names(view: RunViewModel, params: Sequence[str] | None) -> list[str]:
    """Validate `params` against `view`, or without any select the corner plot's default parameters."""
    return view.resolve_names(params) if params else view.parameters.select_leading_names(MAX_CORNER_PARAMETERS)


def collect_charts(view: RunViewModel, index: int, params: Sequence[str] | None) -> dict[str, Chart]:
    """Return the non-empty charts of one round, by name.

    Args:
        view: The run.
        index: The round's index.
        params: The first two are the axes of the charts. By default, the first default pair.
    """
    pair = view.resolve_pair(params)
    sections = [*build_static_charts(view, index, pair).values(), *build_live_charts(view, index, pair).values()]
    return {chart.name: chart for section in sections for chart in section if chart.layers}


def draw_posterior_corner(view: RunViewModel, index: int, names: Sequence[str], *, is_compact: bool = False) -> Figure:
    """Draw the 68% and 95% regions of each pair of parameters, with the overlays and a mock's truth.

    Args:
        view: The run.
        index: The index of a fitted round.
        names: The parameters.
        is_compact: Draw it for a phone's screen.
    """
    panels = {}
    for row, name in enumerate(names):
        panels[row, row] = build_posterior_chart(view, index, (name, name), show_members=False)
        for column in range(row):
            limits = [panels[column, column].x.limits, panels[row, row].x.limits]
            panels[row, column] = build_posterior_chart(
                view, index, (names[column], name), show_members=False, limits=limits
            )
    constraints = view.reader.get_constraints(index)
    return draw_corner(panels, [make_constraint_label(constraints[name]) for name in names], is_compact=is_compact)


def draw_named_figure(
    store: Store, name: str, params: Sequence[str] | None, index: int | None, overlay: ChainSources
) -> Figure:
    """Draw the corner plot or one chart of a store.

    Args:
        store: The store.
        name: `corner`, a chart's name, `robustness` or `validation_N`.
        params: The parameters of the corner plot. For a chart, the first two are its axes.
        index: The round's index. None selects the latest, and a negative one counts from the end.
        overlay: Chains or stores to draw with the posterior.
    """
    view = RunViewModel(store)
    index = view.resolve_round(index)
    view.add_overlays(overlay)
    if name == "corner" and index in view.fits:
        return draw_posterior_corner(view, index, select_corner_names(view, params))
    if name in (charts := collect_charts(view, index, params)):
        return draw_chart(charts[name])
    for section in iter_stored_sections(view, params and view.resolve_names(params)):
        if section.file_stem == name:
            return section.figure
    view.reader.require_unblinded()
    if index not in view.fits:
        raise InputError(f"{view.location} has no posterior in round {index}; wait for its run, or resume it")
    raise InputError(f"round {index} of {view.location} has no figure {name!r}; use corner, {', '.join(charts)}")
