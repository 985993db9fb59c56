"""The status text that the terminal and the page share."""

import math
import shlex
from typing import Literal, NamedTuple

import numpy as np

from lensloop.orchestrator.formatting.job_text import format_needed_node_hours, list_job_details
from lensloop.orchestrator.formatting.text import format_duration, format_timestamp, format_two_digits
from lensloop.orchestrator.state.budget import count_imported_rows
from lensloop.orchestrator.state.verdict import describe_config_change
from lensloop.orchestrator.views.model.run import RunViewModel


class CheckSummary(NamedTuple):
    name: str
    outcome: Literal["passed", "FAILED", "not tested"]
    statistic: str


def format_activity(view: RunViewModel) -> str:
    """Return the text that follows the state of `view`, such as "round 3, fitting round 4"."""
    index = view.latest_round
    if view.state == "finished":
        reason = "at the budget" if view.reader.manifest.finished == "budget" else "early, at the tolerance"
        return f"{reason}, in round {index}"
    if view.state != "running":
        return f"in round {index}"
    if fitting_round := view.poller.heartbeat.get("learning"):
        return f"round {index}, fitting round {fitting_round}"
    return f"round {index}" if view.stats.worker_count or view.poller.status.any() else "starting"


def format_resume_hint(view: RunViewModel) -> str:
    """Return the command that continues the run of `view`; empty unless it is interrupted or failed."""
    if view.state in ("running", "finished"):
        return ""
    heartbeat, location = view.poller.heartbeat, shlex.quote(view.location)
    if not view.reader.config.has_simulator:
        return f"This run goes by hand. Go on with: lensloop propose {location} --out TABLE"
    hint = f"Go on with: lensloop resume {location}"
    if "time" not in heartbeat:
        return hint
    return f"Last seen on {heartbeat['host']}, {format_timestamp(heartbeat['time'])}. {hint}"


def format_progress(view: RunViewModel) -> str:
    """Format the finished and total simulation counts of `view`."""
    return f"{view.stats.finished_count:,} of {view.stats.total_count:,}"


def format_remaining_time(view: RunViewModel) -> str:
    """Format the remaining time of the run of `view`, or its elapsed time once it has stopped."""
    stats = view.stats
    if view.state != "running":
        return f"in {format_duration(stats.elapsed_seconds)}" if stats.elapsed_seconds else ""
    if stats.finished_count == stats.total_count:
        return "only fitting is left"
    if stats.remaining_seconds is None:
        return "time left unknown"
    if view.is_snapshot:
        return f"expected to end by {format_timestamp(view.poller.poll_time + stats.remaining_seconds)}"
    qualifier = "at most" if view.reader.config.tolerance else "about"
    return f"{qualifier} {format_duration(max(stats.remaining_seconds, 1))} left"


def format_busy_workers(view: RunViewModel) -> str:
    """Format the busy and total worker counts of `view`."""
    return f"{view.stats.busy_count:,} of {view.stats.worker_count:,}"


def list_job_tiles(view: RunViewModel) -> list[tuple[str, str, str]]:
    """Return the title, value and note of each tile for the Slurm jobs of `view`; none if it has no such jobs."""
    if not (jobs := view.stats.jobs):
        return []
    node_hours = ("Node-hours", format_two_digits(jobs["node_hours_spent"]), format_needed_node_hours(jobs))
    if jobs["queued"] is None:
        return [node_hours]
    return [("Running jobs", f"{jobs['running']:,}", f"{jobs['queued']:,} queued"), node_hours]


def format_throughput(view: RunViewModel) -> str:
    """Format the simulation rate of `view`, per the shortest period with at least 3 simulations; empty if unknown."""
    if not (rate := view.stats.rate):
        return ""
    periods = (("a second", 1), ("a minute", 60), ("an hour", 3600))
    period, seconds = next(((name, seconds) for name, seconds in periods if rate * seconds >= 3), ("a day", 86400))
    return f"{format_two_digits(rate * seconds)} {period}"


def list_throughput_details(view: RunViewModel) -> list[str]:
    """Return those of the worker count, rate, simulation duration and failure count of `view` that apply."""
    stats = view.stats
    details = [
        f"{format_busy_workers(view)} workers busy" if view.state == "running" and not stats.jobs else "",
        *(list_job_details(stats.jobs) if stats.jobs else ()),
        format_throughput(view),
        "" if stats.median_seconds is None else f"{format_duration(stats.median_seconds)} each",
        f"{stats.failed_count:,} simulation{'s' * (stats.failed_count > 1)} failed" if stats.failed_count else "",
    ]
    return [detail for detail in details if detail]


def explain_missing_posterior(view: RunViewModel, index: int) -> str:
    """Say why round `index` of `view` has no posterior for the current config."""
    if index < view.reader.round_count and view.reader.get_round(index).fit:
        return f"This round was fitted for another {describe_config_change(view.reader, index)}."
    if index == view.latest_round:
        return "None yet. It comes with the first round that learns."
    return "This round only chose points to simulate."


def format_convergence_forecast(view: RunViewModel, index: int, *, as_remainder: bool = False) -> str:
    """Say whether a fitted round has converged, and if not, what it needs. Failed simulations count, as in the budget.

    Args:
        view: The run.
        index: The round's index.
        as_remainder: Give the simulations beyond those that have finished, in place of the budget.
    """
    checks = view.fits[index].checks
    if not checks.is_calibrated:
        return "not calibrated"
    if not (forecast := view.forecast_convergence(index)):
        cause = "too few independent seeds" if checks.method_passed else "the sampler has not converged"
        return "converged" if checks.converged else cause
    required = forecast.required_counts
    if math.isinf(required[1]):
        return "not converging"
    if required[1] < (view.stats.finished_count if as_remainder else forecast.simulation_count) + 1:
        return "close to converging"
    offset = view.stats.finished_count if as_remainder else count_imported_rows(view.reader.manifest)
    low, median, high = map(format_two_digits, np.maximum(required - offset, 0).round())
    interval = "" if low == high else f" (at least {low})" if math.isinf(required[2]) else f" ({low} to {high})"
    return (
        f"needs about {median} more simulations" if as_remainder else f"needs a budget of about {median}"
    ) + interval


def summarise_checks(view: RunViewModel, index: int) -> list[CheckSummary]:
    """Return one entry for each check of the fitted round `index` of `view`."""
    checks = view.fits[index].checks
    tests = {"Coverage": checks.coverage, "Fit": checks.goodness_of_fit}
    summaries = [
        CheckSummary(name, "passed" if test.passed else "FAILED", f"p = {test.p_value:.2g}")
        for name, test in tests.items()
    ]
    if not checks.json["coverage"]["tests"]:
        summaries[0] = CheckSummary("Coverage", "not tested", "")
    if checks.r_hat is not None:
        outcome: Literal["passed", "FAILED"] = "passed" if checks.method_passed else "FAILED"
        summaries.append(CheckSummary("Sampler", outcome, f"R-hat {checks.r_hat:.2f}"))
    return summaries
