"""Lay out one screen of the terminal monitor."""

import textwrap
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from lensloop.learners.checks.verdict import list_notes
from lensloop.orchestrator.formatting.status_text import BLIND_NOTICE
from lensloop.orchestrator.formatting.text import format_constraint, format_single_line
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.terminal.braille_plot import render_braille_plot
from lensloop.storage.errors import StoreError

MAX_NAME_WIDTH = 14
MIN_BODY_HEIGHT = 6
_STATE_COLOURS = {"running": "green", "finished": "blue", "interrupted": "yellow", "failed": "red"}
_OUTCOME_STYLES = {"passed": "green", "FAILED": "bold red", "not tested": "yellow"}
_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"


def render_screen(view: RunViewModel, width: int, height: int) -> list[Text]:
    """Render `view` as at most `height` lines of at most `width` cells."""
    header, footer = _render_header(view, width), _render_footer(view, width, max(2, height // 8))
    # The verdict takes the lines that the constraints can spare.
    footer += _render_verdict(view, width, max(height - len(header) - len(footer) - 2 - MIN_BODY_HEIGHT, 1))
    body_height = height - len(header) - len(footer) - 2
    has_plot = width >= 72 and body_height >= MIN_BODY_HEIGHT and not view.reader.is_blind
    plot_width = min(width * 3 // 8, body_height * 3)
    text_width = width - plot_width - 2 if has_plot else width
    body = _render_constraints(view, text_width, body_height)
    if has_plot:
        try:
            plot = render_braille_plot(view, plot_width, min(body_height, plot_width // 2 + 2))
        except StoreError as error:  # Only the plot reads arrays that the poll has not cached.
            message = textwrap.wrap(format_single_line(str(error)), plot_width)
            plot = [Text(line, "red") for line in message[:body_height]]
        body += [Text() for _ in range(len(plot) - len(body))]
        for index, line in enumerate(plot):
            body[index] = _truncate_line(body[index], text_width, pad=True) + "  " + line
    return [_truncate_line(line, width) for line in [*header, Text(), *body, Text(), *footer][:height]]


def _truncate_line(line: Text, width: int, *, pad: bool = False) -> Text:
    line.truncate(width, overflow="ellipsis", pad=pad)
    return line


def _render_header(view: RunViewModel, width: int) -> list[Text]:
    stats, colour = view.stats, _STATE_COLOURS[view.state]
    state = Text.assemble((f"● {view.state.capitalize()}", f"bold {colour}"), f"  {text.format_activity(view)}  ")
    name = format_single_line(view.title, max(width - state.cell_len - 10, 4))
    title = Text.assemble((name, "bold"), ("  q quits", "dim"))
    progress = f" {text.format_progress(view)} simulations  {text.format_remaining_time(view)}"
    bar_width = max(min(width - len(progress) - 1, width // 3), 0)
    filled_width = bar_width * stats.finished_count // max(stats.total_count, 1)
    lines = [
        state + " " * (width - state.cell_len - title.cell_len) + title,
        Text.assemble(("━" * filled_width, colour), ("─" * (bar_width - filled_width), "dim"), " ", progress),
    ]
    if details := text.list_throughput_details(view):
        lines.append(Text(" · ".join(details)))
    notices = ((view.poller.run_error, "red"), (view.read_error, "red"), (text.format_resume_hint(view), "yellow"))
    for notice, style in notices:
        wrapped = textwrap.wrap(format_single_line(notice), width, max_lines=2, placeholder="…", break_on_hyphens=False)
        lines += [Text(line, style) for line in wrapped]
    return lines


def _render_constraints(view: RunViewModel, width: int, height: int) -> list[Text]:
    """Render each parameter's constraint and sparklines, then a table of the latest rounds if `height` allows."""
    if view.reader.is_blind:
        return [Text(BLIND_NOTICE, "bold")]
    if view.latest_round not in view.fits:
        explanation = textwrap.wrap(text.explain_missing_posterior(view, view.latest_round), width)
        return [Text("Posterior", "bold"), *(Text(line, "dim") for line in explanation)]
    rounds, total_count = list(view.fits), len(view.parameters.names)
    names = view.parameters.select_leading_names(total_count if total_count < height else max(height - 2, 1))
    history = [view.reader.get_constraints(index) for index in rounds]
    labels = [Text(format_single_line(name, MAX_NAME_WIDTH)) for name in names]
    values = [format_constraint(history[-1][name]) for name in names]
    label_width, value_width = min(max(label.cell_len for label in labels), MAX_NAME_WIDTH), max(map(len, values))
    length = max(min((width - label_width - value_width - 6) // 2, max(len(rounds), 5)), 1)
    heading = f"round {view.latest_round}"
    lines = [Text(f"{'':{label_width}}  {heading:{value_width}}  {'mean':{length}}  width", "dim")]
    for name, label, value in zip(names, labels, values, strict=True):
        means = np.array([constraints[name]["mean"] for constraints in history])
        stds = np.array([constraints[name]["std"] for constraints in history])
        # The scale is at least 1σ, so that an insignificant change of the mean looks flat.
        scale = max(abs(means - means[-1]).max(), stds[-1])
        mean_line = _format_sparkline(means, means[-1] - scale, means[-1] + scale, length)
        sparklines = f"{mean_line:{length}}  {_format_sparkline(stds, 0, stds.max(), length)}"
        lines.append(
            _truncate_line(label, label_width, pad=True)
            + Text.assemble("  ", (f"{value:{value_width}}", "bold"), "  ", (sparklines, "cyan"))
        )
    if len(names) < total_count:
        lines.append(Text(f"and {total_count - len(names)} more", "dim"))
    if (free_line_count := height - len(lines) - 2) >= 2:
        lines += [Text(), *_render_round_table(view, rounds[-free_line_count:], width)]
    return lines


def _render_round_table(view: RunViewModel, rounds: Sequence[int], width: int) -> list[Text]:
    counts = [f"{view.fits[index].checks.simulation_count:,}" for index in rounds]
    columns = [["round", *map(str, rounds)], ["sims", *counts]]
    for name in dict.fromkeys([*view.parameters.default_pairs[-1], *view.parameters.names]):
        values = (format_constraint(view.reader.get_constraints(index)[name]) for index in rounds)
        column = [format_single_line(name, MAX_NAME_WIDTH), *values]
        if sum(max(map(len, cells)) + 2 for cells in [*columns, column]) - 2 > width:
            break
        columns.append(column)
    rows = zip(*([cell.rjust(max(map(len, cells))) for cell in cells] for cells in columns), strict=True)
    return [Text("  ".join(row), "" if index else "dim") for index, row in enumerate(rows)]


def _format_sparkline(values: np.ndarray, low: float, high: float, max_length: int) -> str:
    selected = values[np.linspace(len(values) - 1, 0, min(len(values), max_length)).round().astype(int)[::-1]]
    return "".join(
        _SPARKLINE_CHARACTERS[int(level)] for level in np.clip((selected - low) / (high - low or 1) * 8, 0, 7)
    )


def _render_footer(view: RunViewModel, width: int, max_failure_lines: int) -> list[Text]:
    lines, index = [], view.latest_round
    if index in view.fits:
        checks, errors = view.fits[index].checks, view.get_history(index).errors
        errors, forecast = errors[np.isfinite(errors)], text.format_convergence_forecast(view, index, as_remainder=True)
        lines.append(
            Text.assemble(
                "Error ",
                (f"{checks.error:.2f}σ ", "bold"),
                (_format_sparkline(errors, 0, errors.max(initial=0), max(width - 70, 6)), "cyan"),
                f" aim {view.target_error:g}σ: ",
                (forecast, "green" if forecast == "converged" else "yellow"),
            )
        )
        summaries = [
            Text.assemble(f"{name} ", (outcome, _OUTCOME_STYLES[outcome]), (f" {value}", "dim"))
            for name, outcome, value in text.summarise_checks(view, index)
        ]
        lines.append(Text(" · ").join(summaries))
        lines += [Text(format_single_line(note), "yellow") for note in list_notes(checks.json)]
    groups = view.poller.list_failure_groups()
    listed = groups if len(groups) <= max_failure_lines else groups[: max_failure_lines - 1]
    for group in listed:
        lines.append(Text.assemble((f"{len(group.rows):,} failed: ", "red"), format_single_line(group.message, width)))
    if omitted := groups[len(listed) :]:
        row_count = sum(len(group.rows) for group in omitted)
        lines.append(Text.assemble((f"{row_count:,} failed: ", "red"), (f"{len(omitted):,} other messages", "dim")))
    return lines


def _render_verdict(view: RunViewModel, width: int, height: int) -> list[Text]:
    if view.verdict.publishable:
        return [Text("Publishable", "bold green")]
    heading, reasons = "NOT publishable:", [format_single_line(reason) for reason in view.verdict.reasons]
    paragraphs = [f"{heading} {reasons[0]}", *reasons[1:]]
    wrapped = [line for part in paragraphs for line in textwrap.wrap(part, width, break_on_hyphens=False)]
    if len(wrapped) > height:
        wrapped[height - 1 :] = [f"{heading if height == 1 else '…'} `lensloop status` gives every reason."]
    lines = [Text(line) for line in wrapped]
    lines[0].stylize("bold yellow" if view.state == "running" else "bold red", 0, len(heading))
    return lines
