"""Plan which rows each round trains on and how many it proposes. The plan does not depend on timing."""

import bisect
import itertools
from typing import Any, NamedTuple

from lensloop.learners.data.batches import compute_batch_sizes
from lensloop.orchestrator.config.schema.root import Config

type Schedule = dict[str, Any]
"""The manifest's `schedule`, with the keys `workers`, `lag`, `steps` (those that remain) and `ending`."""


class Step(NamedTuple):
    """One planned round."""

    training_row_count: int
    """The round trains on the rows with an index below this."""
    batch_size: int
    """Number of rows that it proposes; 0 in the final fit."""


def build_schedule(config: Config, remaining_budget: int, existing_row_count: int, worker_count: int) -> Schedule:
    """Return the schedule that spends the remaining budget.

    Args:
        config: The run's config, which must have `[budget]`.
        remaining_budget: Number of expensive simulations still to propose.
        existing_row_count: Number of rows in the store.
        worker_count: Number of concurrent simulations to plan for.
    """
    assert config.budget
    lag = compute_default_lag(worker_count, remaining_budget) if config.budget.lag is None else config.budget.lag
    slow_count = len(set(config.space.inferred) - set(config.space.fast))
    steps = plan_steps(remaining_budget, slow_count, existing_row_count, worker_count, lag)
    return {"workers": worker_count, "lag": lag, "steps": add_cheap_rows(steps, config.cheap_ratio), "ending": "budget"}


def compute_default_lag(worker_count: int, budget: int) -> int:
    """Return the number of rows that keep workers busy while a round awaits its slowest row and then trains.

    These rows are proposed from an older posterior, so they are capped at an eighth of the budget.

    Args:
        worker_count: Number of concurrent simulations.
        budget: Number of simulations still to propose.
    """
    return min(4 * (worker_count - 1), budget // 8)


def plan_steps(budget: int, parameter_count: int, existing_row_count: int, worker_count: int, lag: int) -> list[Step]:
    """Return the rounds that propose `budget` new rows, followed by the final fit.

    Args:
        budget: Number of rows to propose.
        parameter_count: Number of inferred parameters that are not fast.
        existing_row_count: Number of rows in the store.
        worker_count: Number of concurrent simulations. Smaller batches are merged, up to a quarter of the budget.
        lag: Number of rows that may still be running when a round starts.
    """
    min_batch_size = min(worker_count, budget // 4)
    boundaries = [0]
    for end in itertools.accumulate(compute_batch_sizes(budget, parameter_count, existing_row_count) if budget else []):
        if end - boundaries[-1] >= min_batch_size and budget - end - lag >= max(min_batch_size, 1):
            boundaries.append(end)
    batch_ends = [0, *(boundary + lag for boundary in boundaries[1:]), budget]
    steps = [
        Step(existing_row_count + boundary, end - start)
        for boundary, (start, end) in zip(boundaries, itertools.pairwise(batch_ends), strict=True)
    ]
    return [step for step in steps if step.batch_size] + [Step(existing_row_count + budget, 0)]


def add_cheap_rows(steps: list[Step], ratio: int) -> list[Step]:
    """Return the plan in which each batch starts with `ratio` cheap rows per expensive row.

    Cheap rows go first, so a broken cheap simulator fails before an expensive call, and the lag holds expensive rows.

    Args:
        steps: A plan of expensive rows, from `plan_steps`.
        ratio: Cheap rows per expensive row.
    """
    existing_row_count = steps[0].training_row_count
    batch_ends = list(itertools.accumulate((step.batch_size for step in steps), initial=existing_row_count))
    return [
        Step(
            row_count + ratio * (batch_ends[bisect.bisect_left(batch_ends, row_count)] - existing_row_count),
            batch_size * (1 + ratio),
        )
        for row_count, batch_size in steps
    ]
