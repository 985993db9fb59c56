"""Whether a run's posterior is publishable, and if not, the step that works for this store. Every view shows this."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensloop.learners.checks.verdict import CONVERGENCE_THRESHOLD_SIGMA, MIN_SEED_COUNT, VerdictContext, list_reasons
from lensloop.orchestrator.state.budget import count_imported_rows, count_proposed_rows, count_unspent_rows
from lensloop.orchestrator.state.forecast import forecast_convergence
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.layout import Status

MIN_GROWTH_FACTOR, MAX_GROWTH_FACTOR = 1.25, 10
"""The suggested budget multiplies the store's simulation count by a factor in this range."""


@dataclass(frozen=True)
class Verdict:
    """It holds no parameter value, so a blind store shows all of it, and no path, so a store's copy has the same."""

    reasons: list[str]
    """Why the posterior is not publishable, each with its remedy."""

    @property
    def publishable(self) -> bool:
        return not self.reasons

    def to_json(self) -> dict[str, Any]:
        """Return the keys that `status --json` and `check --json` share."""
        return {"publishable": self.publishable, "reasons": self.reasons}


def compute_verdict(reader: RunReader, state: str, status: np.ndarray, check: dict[str, Any] | None = None) -> Verdict:
    """Compute the verdict of a run.

    Args:
        reader: The run's records.
        state: The result of `Store.state`.
        status: Each row's `Status`, (row,).
        check: The checks of another fit to the same simulations, in place of the latest round's.
    """
    latest = reader.find_posterior_round()
    if not (latest and latest.fit and reader.manifest.finished):
        return Verdict([_format_unfinished_reason(reader, state, status)])
    context = VerdictContext(
        more_simulations=_format_simulation_step(reader, latest.index, latest.fit.checks.error),
        retry_failures=_format_retry_step(reader, status),
        failures_are_random=reader.config.failures_are_random,
    )
    return Verdict(list_reasons(check or latest.fit.checks.json, context))


def describe_config_change(reader: RunReader, index: int) -> str:
    """Name what has changed since the outdated round `index` of `reader`: the observation, prior or learner."""
    old, new = reader.get_config(reader.get_round(index).config_index), reader.config
    if old.observation_digest != new.observation_digest:
        return "observation"
    return "prior" if old.space.entries != new.space.entries else "learner"


def _format_unfinished_reason(reader: RunReader, state: str, status: np.ndarray) -> str:
    last = reader.round_count - 1
    cause = "The run has not finished"
    if last >= 0 and reader.get_round(last).has_posterior and not reader.is_current(last):
        cause = f"The last fit was for another {describe_config_change(reader, last)}"
    if state == "running":
        return f"{cause}; wait for the final fit."
    if reader.config.has_simulator or (status.all() and not count_unspent_rows(reader.manifest, reader.config.budget)):
        remedy = "correct the cause of its failure, and " * (state == "failed")
        return f"{cause}; {remedy}continue with `lensloop resume STORE`."
    return (
        f"{cause}; write the next batch with `lensloop propose STORE --out TABLE`, simulate it, and add the results "
        "with `lensloop import STORE TABLE`."
    )


def _format_simulation_step(reader: RunReader, index: int, error: float) -> str:
    """Return the step that adds simulations after the final round `index`, whose error in σ is `error`."""
    config, budget = reader.config, _suggest_budget(reader, index)
    # A tolerance above either value would end the run before its next batch, or before it has converged.
    stops_early = (config.tolerance or 0) > min(error, CONVERGENCE_THRESHOLD_SIGMA)
    obstacles = {"budget.tolerance": stops_early, "learner.frozen": config.is_frozen}
    edits = [f"remove {key}" for key, is_obstacle in obstacles.items() if is_obstacle]
    edits += ["list enough unused points in acquisition.candidates"] * config.has_candidates
    if config.has_simulator:
        command = f"run `lensloop resume STORE {'--config FILE ' * bool(edits)}--simulations {budget}`"
        return f"in the config, {' and '.join(edits)}, then {command}" if edits else command
    edits.append(f"set budget.simulations = {budget}")
    return (
        f"import more with `lensloop import STORE TABLE`; or, in the config, {' and '.join(edits)}, then choose them "
        "with `lensloop propose STORE --config FILE --out TABLE`"
    )


def _suggest_budget(reader: RunReader, index: int) -> int:
    """Return the budget at which the forecast from round `index` converges, rounded up to two digits."""
    imported_count = count_imported_rows(reader.manifest)
    row_count = imported_count + count_proposed_rows(reader.manifest)
    forecast = forecast_convergence(reader, index, CONVERGENCE_THRESHOLD_SIGMA)
    min_count = max(MIN_GROWTH_FACTOR * row_count, row_count + MIN_SEED_COUNT)
    required_count = np.clip(forecast.required_counts[1] if forecast else 0, min_count, MAX_GROWTH_FACTOR * row_count)
    budget = required_count - imported_count
    unit = 10 ** (math.floor(math.log10(budget)) - 1)
    return max(math.ceil(budget / unit) * unit, reader.config.budget)


def _format_retry_step(reader: RunReader, status: np.ndarray) -> str:
    """Return the step that replaces the failed rows of `status`. `--retry-failed` reruns only the proposed ones."""
    is_rerun = np.zeros(len(status), bool)
    for entry in reader.manifest.rounds if reader.config.has_simulator else ():
        is_rerun[entry["start"] : entry["start"] + entry["size"]] = True
    is_rerun = is_rerun[status == Status.FAILED]
    steps = []
    if is_rerun.any():
        steps.append("run `lensloop resume STORE --retry-failed`, with --same-simulator if you edited the simulator")
    if not is_rerun.all():
        steps.append(f"add {'the imported ones' if steps else 'the results'} with `lensloop import STORE TABLE`")
    return f"correct the cause and rerun them with their own seeds: {', and '.join(steps)}"
