"""Decide whether a run's simulations remain valid under a new config, and what else must change with it."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np

from lensloop.orchestrator.campaign.blinding import find_mock_round
from lensloop.orchestrator.campaign.candidate_pool import require_enough_candidates
from lensloop.orchestrator.campaign.feasibility import require_prior_coverage
from lensloop.orchestrator.campaign.schedule import Schedule, build_schedule
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.compatibility import (
    describe_cheap_simulator_changes,
    describe_simulator_changes,
    describe_summary_changes,
)
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.upgrades import inherit_omitted_settings
from lensloop.orchestrator.config_loading import simulate_mock_observation
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.state.budget import count_proposed_rows
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.state.status import read_current_digest

logger = logging.getLogger("lensloop")


@dataclass(frozen=True)
class ConfigChange:
    """A validated config, and the values of the manifest to commit with it."""

    inputs: ResolvedConfig
    schedule: Schedule | None
    stop_reason: str | None
    """The manifest's `finished`; None if the run must continue."""
    held_rows: list[int]
    retries_failures: bool
    """Whether failed rows become pending, because the simulator that never succeeded has been replaced."""


def plan_config_change(state: CampaignState, new: ResolvedConfig, *, same_simulator: bool) -> ConfigChange | None:
    """Validate a new config without writing. Return None if it equals the current one.

    Args:
        state: The run.
        new: The new config.
        same_simulator: The user's declaration that changes to the simulator affect no result.
    """
    old, manifest = state.inputs, state.manifest
    new = inherit_omitted_settings(new, old).inherit_dependencies(old)
    _require_compatible_rows(state, new)
    simulator_differs = _compare_simulators(state, new, same_simulator)
    _enforce_blinding(state, new)
    new = _resolve_observation(state, new, simulator_differs)
    if (proposed_count := count_proposed_rows(manifest)) > new.budget:
        logger.warning("%d simulations have been proposed already, so the budget stays at that", proposed_count)
        new = new.with_budget(proposed_count)
    # Compare with the stored digest: a release with other defaults computes another digest for the same config.
    stored_digest = read_current_digest(state.store)
    has_same_candidates = np.array_equal(np.asarray(new.candidates), np.asarray(old.candidates))
    has_same_candidates &= new.suite == old.suite
    if has_same_candidates and (
        new.config,
        new.question,
        new.path,
        new.sources.hashes,
        new.sources.dependencies,
        new.versions,
    ) == ((old.config, stored_digest, old.path, old.sources.hashes, old.sources.dependencies, old.versions)):
        return None
    require_enough_candidates(new, state)
    schedule, stop_reason = manifest.schedule, manifest.finished if new.question == stored_digest else None
    if (new.config.budget, new.config.cheap_ratio) != (old.config.budget, old.config.cheap_ratio):
        remaining_budget = state.get_remaining_budget(new)
        if schedule:
            schedule = build_schedule(new.config, remaining_budget, manifest.rows, schedule["workers"])
        stop_reason = None if remaining_budget else stop_reason
    if new.config.parameters != old.config.parameters:
        may_simulate = not schedule or any(batch_size for _, batch_size in schedule["steps"])
        require_prior_coverage(state, new, may_simulate=may_simulate)
    held_rows = [] if simulator_differs and not same_simulator else manifest.held
    return ConfigChange(new, schedule, stop_reason, held_rows, simulator_differs and not state.has_success(cheap=False))


def _require_compatible_rows(state: CampaignState, new: ResolvedConfig) -> None:
    """Raise if `new` changes the columns of `theta` or the seed, or drops the simulator of existing cheap rows."""
    old = state.inputs
    if (old_names := old.config.space.names) != (new_names := new.config.space.names):
        raise InputError(
            f"{new.path}: the free parameters changed from {', '.join(old_names)} to {', '.join(new_names)}; "
            "keep them and their order, or start a new store"
        )
    if (old_names := old.config.space.fast) != (new_names := new.config.space.fast):
        raise InputError(
            f"{new.path}: the fast parameters changed from {', '.join(old_names) or 'none'} to "
            f"{', '.join(new_names) or 'none'}; keep them, or start a new store"
        )
    if old.config.seed != new.config.seed:
        raise InputError(
            f"{new.path}: seed changed from {old.config.seed} to {new.config.seed}; set seed = {old.config.seed}"
        )
    if state.manifest.is_cheap.any() and not new.config.cheap_simulator:
        raise InputError(
            f"{state.store.location} has rows of cheap_simulator; keep that table, and set budget.cheap_ratio = 0"
        )


def _compare_simulators(state: CampaignState, new: ResolvedConfig, same_simulator: bool) -> bool:
    """Return whether either simulator differs. Raise if that would mix results and `same_simulator` is False."""
    old, location = state.inputs, state.store.location
    simulator_differences, summary_differences = (
        describe_simulator_changes(old, new),
        describe_summary_changes(old, new),
    )
    cheap_differences = describe_cheap_simulator_changes(old, new)
    conflicts = simulator_differences + summary_differences if state.has_success(cheap=False) else []
    conflicts += cheap_differences if state.has_success(cheap=True) else []
    if conflicts and not same_simulator:
        remedy = "start a new store"
        keeps_maps = old.config.simulator and old.config.simulator.keep_maps
        if summary_differences and not simulator_differences and keeps_maps:
            remedy = f"summarise its maps anew with `lensloop import NEW_STORE {location} --config {new.path}`"
        raise InputError(
            f"{location} would mix two simulators' results: {'; '.join(dict.fromkeys(conflicts))}. "
            f"Revert the change, or {remedy}. If no result can change, add --same-simulator"
        )
    return bool(simulator_differences or summary_differences or cheap_differences)


def _enforce_blinding(state: CampaignState, new: ResolvedConfig) -> None:
    """Raise if `new` would unblind the store, or freezes the learner without a finished run on a mock."""
    if not new.config.blind:
        RunReader(state.store).require_unblinded()
    if new.config.learner.frozen:
        is_replanned = new.config.budget != state.inputs.config.budget
        row_count = max(state.get_remaining_budget(new), 0) if is_replanned else state.unproposed_row_count
        find_mock_round(state.store, new, row_count)


def _resolve_observation(state: CampaignState, new: ResolvedConfig, simulator_differs: bool) -> ResolvedConfig:
    """Return `new` with an observed vector of the stored length, reusing the stored mock if it is still valid."""
    old = state.inputs
    if new.observed is None:
        if not simulator_differs and new.config.observation == old.config.observation:
            new = dataclasses.replace(new, observed=old.observed, observed_map=old.observed_map)
        else:
            new = simulate_mock_observation(new)
    assert new.observed is not None
    if state.manifest.features not in (0, len(new.observed)):
        raise InputError(
            f"{new.path}: the observation has {len(new.observed)} values, but the simulations in "
            f"{state.store.location} have {state.manifest.features}; correct it, or start a new store"
        )
    return new
