"""The report's sections for a store's named analyses and validations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from lensloop.orchestrator.formatting import analysis_text
from lensloop.orchestrator.plotting.render import draw_panels
from lensloop.orchestrator.state.analyses import read_analyses, read_validations, summarise_analyses
from lensloop.orchestrator.views.charts.analyses import build_validation_charts, build_whisker_charts
from lensloop.orchestrator.views.model.run import RunViewModel


@dataclass(frozen=True)
class AnalysisSection:
    """A section of the report: the robustness tests, a validation, a tension or the components."""

    file_stem: str
    title: str
    lines: list[str]
    figure: Figure
    table: analysis_text.Table = field(default_factory=list)


def iter_stored_sections(view: RunViewModel, params: Sequence[str] | None) -> Iterator[AnalysisSection]:
    """Yield one section for all named analyses, if there are any, and one for each validation.

    Args:
        view: The run.
        params: The parameters of the whisker plot. By default, those of interest.
    """
    if not view.reader.find_posterior_round():
        return
    (current, outdated), get_label = read_analyses(view.reader), view.parameters.get_label
    if len(current) > 1 or outdated:
        summary = summarise_analyses(view.reader)
        names = (params or summary["parameters_of_interest"])[: analysis_text.MAX_TABLE_PARAMETERS]
        figure = draw_panels(build_whisker_charts(summary, names, get_label))
        table = analysis_text.build_robustness_table(summary, names, get_label)
        lines = analysis_text.list_robustness_notes(summary)
        lines += ["* marks an analysis that is not publishable."] * any(
            a["reasons"] for a in summary["analyses"].values()
        )
        yield AnalysisSection("robustness", "Robustness", lines, figure, table)
    for number, record in enumerate(read_validations(view.reader), 1):
        if charts := build_validation_charts(record, get_label):
            lines = [*analysis_text.list_validation_notes(record.summary), *record.summary["warnings"]]
            table = analysis_text.build_validation_table(record.summary, get_label)
            title = f"Validation on {record.title}"
            yield AnalysisSection(f"validation_{number}", title, lines, draw_panels(charts), table)
