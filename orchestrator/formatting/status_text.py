"""Format a run's status as lines of text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lensloop.learners.checks.verdict import format_verdict
from lensloop.orchestrator.formatting.job_text import list_job_details
from lensloop.orchestrator.formatting.text import escape_control_characters, format_constraint

BLIND_NOTICE = "Blind: the parameters' values are hidden until `lensloop unblind`."
_MAX_OUTPUT_LINES = 6


def format_conventions(conventions: Mapping[str, Any]) -> str:
    """Format `conventions`, the results of the shear convention tests `axes` and `sign`, as one sentence."""
    axes, sign = (
        f"{'verified' if conventions[key]['verified'] else 'not verified'} ({conventions[key]['sigma']:.1f}σ)"
        for key in ("axes", "sign")
    )
    return f"Shear conventions: the axes are {axes}, and the overall sign is {sign}."


def format_verdict_lines(reasons: Sequence[str]) -> list[str]:
    """Format the verdict whose `reasons` against publication are given, with control characters escaped."""
    lines = ["NOT publishable:", *(f"- {reason}" for reason in reasons)] if reasons else ["Publishable."]
    return [escape_control_characters(line) for line in lines]


def format_status_lines(status: Mapping[str, Any]) -> list[str]:
    """Format `status`, the object that `lensloop status --json` prints, with control characters escaped."""
    counts = status["simulations"]
    reason = {"budget": " at the budget", "tolerance": " early, at the tolerance"}.get(status["stopped_by"], "")
    state = status["state"].capitalize() + (reason if status["state"] == "finished" else "")
    details = [f"{counts[key]} {key}" for key in ("failed", "running", "imported") if counts[key]]
    if counts["cheap"]:
        details.append(f"and {counts['cheap']} cheap ones")
    lines = [
        f"{state}, in round {status['round']}: {counts['done']} simulations done"
        + "".join(f", {detail}" for detail in details)
        + f" (budget {counts['budget']})."
    ]
    if status["jobs"]:
        lines.append(f"Slurm: {'; '.join(list_job_details(status['jobs']))}.")
    if status["message"]:
        lines.append(status["message"].partition("\n")[0])
    for failure in status["failures"]:
        lines.append(f"{failure['count']} failed, as row {failure['row']} did: {failure['message']}")
        lines += [textwrap.indent(line, "    | ") for line in failure["output"].splitlines()[-_MAX_OUTPUT_LINES:]]
    if status["blind"]:
        lines.append(BLIND_NOTICE)
    if (conventions := status["conventions"]) and not conventions["sign"]["verified"]:
        lines.append(format_conventions(conventions))
    width = max(map(len, status["posterior"]), default=0)
    lines += [f"  {name:<{width}} = {format_constraint(moments)}" for name, moments in status["posterior"].items()]
    if status["check"]:
        lines += format_verdict(status["check"])
    return [escape_control_characters(line) for line in lines] + format_verdict_lines(status["reasons"])
