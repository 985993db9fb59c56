"""The results of `analyse`, `compare` and `validate` as tables and lines of text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lensloop.orchestrator.formatting.labels import (
    Label,
    make_constraint_label,
    make_formula_label,
    make_text_label,
)
from lensloop.orchestrator.formatting.text import format_single_line

MAX_TABLE_PARAMETERS = 4

type Table = list[list[Label]]
"""A header row, then the others."""


def build_robustness_table(
    summary: Mapping[str, Any], names: Sequence[str], get_label: Callable[[str], Label] = make_text_label
) -> Table:
    """Return one row for each analysis.

    Args:
        summary: The object that `analyse --json` prints.
        names: The parameters to show. Each has its constraint, or its width ratio if the store is blind, and its shift.
        get_label: Labels a parameter.
    """
    header = [make_text_label("Analysis"), make_text_label("Features")]
    for name in names:
        label = get_label(name)
        header += [label.append_text("width") if summary["blind"] else label, make_text_label("Shift")]
    rows = [header + [make_text_label(heading) for heading in ("Fit p", "ln B", "Publishable")]]
    for title, analysis in summary["analyses"].items():
        row = [make_text_label(title), make_text_label(str(analysis["feature_count"]))]
        for name in names:
            if name not in analysis["shift"]:
                row += [make_text_label("fixed"), make_text_label("")]
                continue
            width = make_text_label(f"×{analysis['width_ratio'][name]:.2f}")
            row.append(width if summary["blind"] else make_constraint_label(analysis["posterior"][name]))
            row.append(_make_sigma_label(analysis["shift"][name]) if rows[1:] else make_text_label(""))
        factor = analysis["log_bayes_factor"]
        row += [
            make_text_label(f"{analysis['fit_p_value']:.2g}"),
            make_text_label("") if factor is None else make_formula_label("{}", "{}", [f"{factor:+z.2f}"]),
            make_text_label("yes" if analysis["publishable"] else "NO"),
        ]
        rows.append(row)
    return rows


def list_robustness_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines below the table of `summary`: each analysis's definition, and why it is not publishable."""
    lines = ["Shifts are in the baseline's σ. ln B is against the run's prior, with the same features."]
    titles_by_reason: dict[str, list[str]] = {}
    for title, analysis in summary["analyses"].items():
        request = analysis["request"]
        parts = [f"{key} {' '.join(request[key])}" for key in ("features", "without") if request[key]]
        parts += [f"{name} = {_format_entry(entry)}" for name, entry in request["parameters"].items()]
        lines += [f"{title}: {'; '.join(parts)}."] if parts else []
        for reason in analysis["reasons"]:
            titles_by_reason.setdefault(reason, []).append(title)
    lines += [f"{', '.join(titles)}: {reason}" for reason, titles in titles_by_reason.items()]
    if summary["outdated"]:
        lines.append(f"Of an earlier round: {', '.join(summary['outdated'])}. `lensloop analyse STORE` updates them.")
    return [format_single_line(line) for line in lines]


def format_comparison(result: Mapping[str, Any]) -> list[str]:
    """Format `result`, the object that `compare --json` prints."""
    factor = result["log_bayes_factor"]
    line = (
        f"ln B = {factor:+z.2f} ± {result['error']:.2f} for {result['first']} against {result['second']}, "
        f"which favours {result['first' if factor > 0 else 'second']}."
    )
    return [format_single_line(text) for text in (line, *result["reasons"])]


def build_validation_table(summary: Mapping[str, Any], get_label: Callable[[str], Label] = make_text_label) -> Table:
    """Return one row for each parameter, or no row at all if the mocks have neither true values nor pairs.

    Args:
        summary: The object that `validate --json` prints.
        get_label: Labels a parameter.
    """
    headings = ["Bias", "In 68%", "In 95%"] * ("bias" in summary) + ["Shift"] * ("shift" in summary)
    rows = [[make_text_label(heading) for heading in ("Parameter", *headings)]]
    for name in summary["parameters"]:
        row = [get_label(name)]
        if "bias" in summary:
            row.append(_make_sigma_label(summary["bias"][name]["sigma"], summary["bias"][name]["error"]))
            row += [
                make_text_label(f"{100 * level['fraction']:.0f} ± {level['error']:.0%}")
                for level in summary["coverage"][name].values()
            ]
        if "shift" in summary:
            row.append(_make_sigma_label(summary["shift"][name]["sigma"], summary["shift"][name]["error"]))
        rows.append(row)
    return rows if headings else []


def list_validation_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines that go with the table of `summary`, the object that `validate --json` prints."""
    lines = [f"{summary['count']} posteriors, of {summary['mocks']}."]
    if "bias" in summary:
        lines.append("Bias is the mean of (posterior mean − truth) / σ. The intervals are equal-tailed.")
    if joint := summary.get("joint_shift"):
        lines.append(f"{summary['paired']} shifts {', '.join(joint['parameters'])} by {joint['sigma']:.2f}σ together.")
    return [format_single_line(line) for line in lines]


def format_text_table(table: Table) -> list[str]:
    """Return the lines of `table`, with aligned columns."""
    widths = [max(len(cell.text) for cell in column) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell.text.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table
    ]


def _make_sigma_label(value: float, error: float | None = None) -> Label:
    if error is None:
        return make_formula_label("{}σ", r"{}\sigma", [f"{value:+z.2f}"])
    return make_formula_label("{} ± {}σ", r"{} \pm {}\sigma", [f"{value:+z.2f}", f"{error:.2f}"])


def _format_entry(entry: float | Mapping[str, Any]) -> str:
    if not isinstance(entry, Mapping):
        return f"{entry:g}"
    return format_single_line(", ".join(f"{key} {value}" for key, value in entry.items()), 200)
