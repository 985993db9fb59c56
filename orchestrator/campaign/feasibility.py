"""Reject a config that cannot lead to a posterior, before any simulation is spent."""

import numpy as np

from lensloop.learners.checks.support import require_support
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.orchestrator.campaign.history import read_simulated_priors
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.errors import InputError
from lensloop.storage.layout import Status


def require_runnable_config(inputs: ResolvedConfig) -> None:
    """Raise `InputError` if a new run would have no simulator or too small a budget.

    Args:
        inputs: The new run's config.
    """
    inputs.simulator_spec  # noqa: B018  (raises if there is no simulator)
    _require_simulation_count(inputs, inputs.budget)


def require_feasible_run(state: CampaignState) -> None:
    """Raise if the existing and planned simulations are too few, or do not cover the prior.

    Args:
        state: The run, with its current config.
    """
    if not state.manifest.finished:
        require_prior_coverage(state, state.inputs, may_simulate=bool(state.unproposed_row_count))
    expensive_status = state.status[~state.manifest.is_cheap]
    _require_simulation_count(state.inputs, int(np.sum(expensive_status != Status.FAILED)) + state.unspent_budget)


def require_prior_coverage(state: CampaignState, inputs: ResolvedConfig, *, may_simulate: bool) -> None:
    """Raise if a prior extends beyond the simulations, unless future simulations can cover it.

    Args:
        state: The run.
        inputs: The config whose prior is checked.
        may_simulate: Whether the schedule still proposes rows.
    """
    simulated_spaces = [parse_config({"parameters": table}).space for table in read_simulated_priors(state.store)]
    space, can_widen = inputs.config.space, may_simulate and state.get_remaining_budget(inputs)
    if simulated_spaces and not can_widen:
        simulated_spaces = _select_spaces_within_cuts(space, simulated_spaces)
    space, *simulated_spaces = map(_remove_derived, [space, *simulated_spaces])
    if can_widen:
        # New rows can widen an inferred range, but cannot redraw the nuisance parameters of existing rows.
        inferred = {name: entry for name, entry in space.entries.items() if name in space.inferred or name == "s_8"}
        simulated_spaces = [
            ParameterSpace({name: entry for name, entry in simulated.entries.items() if name != "s_8"} | inferred)
            for simulated in simulated_spaces
        ]
    require_support(space, simulated_spaces)


def _select_spaces_within_cuts(space: ParameterSpace, simulated_spaces: list[ParameterSpace]) -> list[ParameterSpace]:
    """Return the `simulated_spaces` whose cuts on derived parameters `space` keeps. Raise if there is none."""

    def find_lost_cut(simulated: ParameterSpace) -> str | None:
        for name, (low, high) in simulated.cuts.items():
            new_low, new_high = space.cuts.get(name, (-np.inf, np.inf))
            is_kept = space.expressions.get(name) == simulated.expressions[name] and low <= new_low <= new_high <= high
            if not is_kept and not (name == "s_8" and simulated.has_s_8):
                return f"parameters.{name} = {simulated.expressions[name]} was simulated only within {[low, high]}"
        return None

    if not (selected := [simulated for simulated in simulated_spaces if not find_lost_cut(simulated)]):
        raise InputError(
            f"{find_lost_cut(simulated_spaces[-1])}; keep those bounds, or raise the budget so that the new region "
            "is simulated"
        )
    return selected


def _remove_derived(space: ParameterSpace) -> ParameterSpace:
    """Return `space` without labels and derived parameters, except for a cut on S8, whose range is exact."""
    entries = {
        name: entry.model_copy(update={"latex": None}) if isinstance(entry, Parameter) else entry
        for name, entry in space.entries.items()
        if name not in space.expressions or (name == "s_8" and space.has_s_8)
    }
    return ParameterSpace(entries)


def _require_simulation_count(inputs: ResolvedConfig, max_success_count: int) -> None:
    if max_success_count < inputs.min_simulation_count:
        raise InputError(
            f"{inputs.path}: budget.simulations = {inputs.budget} allows {max_success_count} good simulations at most, "
            f"and a posterior needs {inputs.min_simulation_count}; raise the budget"
        )
