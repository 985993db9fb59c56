"""The table of constraints, for the page and for LaTeX."""

from collections.abc import Sequence

from lensloop.learners.checks.verdict import format_verdict
from lensloop.orchestrator.formatting.labels import (
    Label,
    make_constraint_label,
    make_formula_label,
    make_rounded_label,
    make_text_label,
)
from lensloop.orchestrator.formatting.status_text import format_verdict_lines
from lensloop.orchestrator.formatting.text import format_single_line
from lensloop.orchestrator.views.model.parameters import ParameterViewModel
from lensloop.orchestrator.views.model.run import RunViewModel

_PRIOR_SYMBOLS = {"uniform": "U", "log_uniform": "logU", "normal": "N", "density": "tabulated"}
_ERRORS_HTML = '{}<span class="errors"><span>+{}</span><span>-{}</span></span>'


def build_constraint_table(view: RunViewModel, index: int) -> list[list[Label]]:
    """Return a header row, then one row for each parameter of the fitted round `index` of `view`."""
    parameters, constraints = view.parameters, view.reader.get_constraints(index)
    truth_heading = ["Truth"] if parameters.truth else []
    calibrated_errors = view.fits[index].checks.parameter_errors
    headings = ["Parameter", "Mean ± std", "Median, 68%", "95% interval", "Error", "Prior"]
    headings += [*truth_heading, *parameters.overlays]
    rows = [[make_text_label(heading) for heading in headings]]
    for name in parameters.names:
        (low_95, low_68, median, high_68, high_95), std = constraints[name]["quantiles"], constraints[name]["std"]
        errors = [median, high_68 - median, median - low_68]
        row = [
            parameters.get_label(name),
            make_constraint_label(constraints[name]),
            make_rounded_label(_ERRORS_HTML, "{}^{{+{}}}_{{-{}}}", errors, std, "{} +{} -{}"),
            make_rounded_label("[{}, {}]", "[{},\\ {}]", [low_95, high_95], std),
            make_text_label(f"{calibrated_errors[name]:.2f}σ" if name in calibrated_errors else ""),
            _make_prior_label(parameters, name),
        ]
        if parameters.truth:
            row.append(make_rounded_label("{}", "{}", [parameters.truth[name]], std))
        row += [
            make_constraint_label({"mean": chain.mean[name], "std": chain.std[name]})
            if name in chain.names
            else make_text_label("")
            for chain in parameters.overlays.values()
        ]
        rows.append(row)
    return rows


def format_latex_table(view: RunViewModel, index: int) -> str:
    """Format round `index` of `view` as a `tabular` that needs no package, below comments that give its checks."""
    table, checks = build_constraint_table(view, index), view.fits[index].checks
    comments = [f"lensloop: round {index}, {checks.simulation_count} simulations.", *format_verdict(checks.json)]
    comments += format_verdict_lines(view.verdict.reasons) if index == view.latest_round else []
    return format_tabular(table, comments)


def format_tabular(table: Sequence[Sequence[Label]], comments: Sequence[str]) -> str:
    """Format `table`, whose first row is its header, as a `tabular` below one line for each of `comments`."""
    # After \\, LaTeX would read a leading [ or * as an argument.
    header, *rows = (
        " & ".join(f"{{{cell.latex}}}" if cell.latex[:1] in ("[", "*") else cell.latex for cell in row) + r" \\"
        for row in table
    )
    return "\n".join(
        [
            *(f"% {format_single_line(comment)}" for comment in comments),
            r"{\renewcommand{\arraystretch}{1.3}",
            rf"\begin{{tabular}}{{l{'c' * (len(table[0]) - 1)}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}}",
            "",
        ]
    )


def _make_prior_label(parameters: ParameterViewModel, name: str) -> Label:
    kind, arguments = parameters.get_prior(name)
    label = make_text_label(_PRIOR_SYMBOLS.get(kind, kind))
    if kind in _PRIOR_SYMBOLS:
        label += _make_pair_label("()", arguments)
    if bounds := parameters.get_truncation(name):
        label = label.append_text("in").append_text("") + _make_pair_label("[]", bounds)
    return label


def _make_pair_label(brackets: str, numbers: Sequence[float]) -> Label:
    html, latex = (f"{brackets[0]}{{}},{space}{{}}{brackets[1]}" for space in (" ", "\\ "))
    return make_formula_label(html, latex, [f"{number:.10g}" for number in numbers])
