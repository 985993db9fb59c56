"""Manual batches: `propose` writes the pending points, and `import` stores results. Neither needs Ray."""

import csv
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lensloop.learners.checks.verdict import MIN_SEED_COUNT
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.matched_seeds import require_distinct_results
from lensloop.orchestrator.campaign.simulation_requests import read_proposed_draws
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.learner import LearnerProcess, require_local_gpu
from lensloop.orchestrator.paths import prepare_output_path
from lensloop.orchestrator.suites.fast_values import FAST_SEED_COLUMN
from lensloop.orchestrator.suites.matching import plan_import
from lensloop.orchestrator.suites.reader import NO_SEED, Suite
from lensloop.simulators.fast_stage import build_fast_draws

log = logging.getLogger("lensloop")


@dataclass(frozen=True)
class Imported:
    """The number of a source's simulations in each category."""

    proposed: int
    """Results for rows that the run had proposed."""
    added: int
    """New simulations, and stored ones that gained realisations or a first result."""
    known: int
    """Skipped, since the store has them already."""
    failed: int
    """Those among `proposed` and `added` that have no finite vector."""


def write_proposals(campaign: Campaign, out: Path) -> int:
    """Fit each round of `campaign` that is ready, write its pending rows to the table `out`, and return their count.

    With fast parameters the table has one line for each fast draw of each row.
    """
    require_distinct_results(campaign.inputs.config, campaign.columns, campaign.store.location)
    if campaign.inputs.config.cheap_simulator:
        raise InputError(f"{campaign.inputs.path}: cheap_simulator cannot be run by hand; use `lensloop resume`")
    settings = campaign.inputs.config.learner
    require_local_gpu(settings.cpus, settings.gpus)
    learner = LearnerProcess(settings.cpus, settings.gpus)
    campaign.ensure_schedule(worker_count=1)
    try:
        while step := campaign.get_next_step():
            campaign.add_round(step, campaign.fit_round(step, learner))
    finally:
        learner.close()
    columns, space, rows = campaign.columns, campaign.inputs.config.space, campaign.pending_rows
    with prepare_output_path(out), out.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, delimiter="," if out.suffix.lower() == ".csv" else " ", lineterminator="\n")
        names = [*space.names, *space.fixed]
        table.writerow([*names, "seed", *([FAST_SEED_COLUMN] if space.fast else [])])
        draws = read_proposed_draws(campaign, rows)
        for row in rows.tolist():
            values, seed = space.get_parameter_values(columns["theta"][row]), int(columns["seed"][row])
            if not space.fast:
                table.writerow([*(values[name] for name in names), seed])
                continue
            for draw in build_fast_draws(values, seed, space.fast, draws[row]):
                table.writerow([*(draw.params[name] for name in names), seed, draw.seed])
    return len(rows)


def import_suite(campaign: Campaign, suite: Suite) -> Imported:
    """Store the simulations of `suite` that the store of `campaign` lacks. A refusal leaves the store unchanged."""
    suite = suite.align_features(campaign.manifest.table_columns)
    plan = plan_import(campaign, suite)
    if suite.feature_names and not campaign.manifest.table_columns:
        campaign.set_table_columns(suite.feature_names)
    campaign.commit_imported_outcomes(plan.proposed, plan.replacements, list(plan.extensions.values()))
    indices, additions = list(plan.additions), list(plan.additions.values())
    if additions:
        metadata = {"source": suite.source, "priors": suite.priors}
        campaign.add_import(suite.theta[indices], suite.seeds[indices], additions, metadata)
        _warn_of_shared_seeds(campaign, suite.source)
    added_count = len(additions) + len(plan.replacements) + len(plan.extensions)
    failed_count = sum(outcome.summary is None for outcome in plan.proposed + additions)
    return Imported(
        len(plan.proposed), added_count, len(suite.outcomes) - len(plan.proposed) - added_count, failed_count
    )


def _warn_of_shared_seeds(campaign: Campaign, source: str) -> None:
    """Log a warning if the store's rows share so few seeds that no fit of them is publishable."""
    seeds = campaign.columns["seed"][: campaign.manifest.rows]
    seed_count = len(np.unique(seeds[seeds != NO_SEED])) + np.count_nonzero(seeds == NO_SEED)
    if seed_count < min(MIN_SEED_COUNT, len(seeds)):
        log.warning(
            f"{source}: the store's {len(seeds)} simulations share {seed_count} seed{'s' * int(seed_count > 1)}, and "
            f"equal seeds mean equal noise; a publishable posterior needs at least {MIN_SEED_COUNT}. Add runs with "
            "independent seeds, which may all be at one point, or correct `seed` if the runs are independent"
        )
