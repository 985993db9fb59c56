"""A batch as the store keeps it: its points, which of them share the matched seed, and its fast draws."""

import numpy as np
from scipy.spatial import distance

from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.records import LabelledArray, Task

FIRST_REPLICATE_COUNT = 3
"""A matched design repeats its most central point with this many new seeds, which give the size of the noise."""


def design_batch(task: Task, count: int, rng: np.random.Generator, used: np.ndarray) -> dict[str, LabelledArray]:
    """Design a space-filling batch, for a run that has nothing to learn from yet.

    Args:
        task: Gives the prior, and any matched seed or pool of candidates.
        count: The number of simulations.
        rng: Scrambles the Sobol sequence.
        used: The rows of `theta` that the store has already, (simulation, parameter).
    """
    theta, is_matched = sample_prior_sobol(task.space, count, rng), np.zeros(count, bool)
    if task.matched_seed is not None and count > 2 * FIRST_REPLICATE_COUNT:
        # The replicates come first, since a round need not wait for the last rows of a batch.
        is_matched[FIRST_REPLICATE_COUNT:] = True
        theta = np.roll(theta, FIRST_REPLICATE_COUNT, axis=0)
        central = FIRST_REPLICATE_COUNT + np.argmin(
            np.sum(((theta - theta.mean(0)) / theta.std(0))[is_matched] ** 2, axis=1)
        )
        visible = [name in task.space.inferred for name in task.space.names]
        theta[np.ix_(~is_matched, visible)] = theta[central, visible]
    return finish_batch(task, theta, is_matched, used, rng)


def list_unused_candidates(task: Task, used: np.ndarray) -> np.ndarray:
    """List the rows of the pool that the prior allows, and that have not been proposed or imported.

    Args:
        task: Gives the pool and the prior.
        used: The rows of `theta` that the store has already, (simulation, parameter).

    Returns:
        (candidate, parameter).
    """
    assert task.candidates is not None
    space, pool = task.space, task.candidates
    slow = [name not in space.fast for name in space.names]
    low, high = np.array([space.ranges[name] for name in space.names]).T
    pool = np.where(slow, pool, (low + high) / 2)
    pool = pool[np.sort(np.unique(pool, axis=0, return_index=True)[1])]
    is_allowed = space.is_in_support(pool[:, [name in space.inferred for name in space.names]])
    is_allowed &= np.all((low <= pool) & (pool <= high), axis=1)
    known = {row.tobytes() for row in np.ascontiguousarray(used[:, slow], float)}
    return pool[is_allowed & [row.tobytes() not in known for row in np.ascontiguousarray(pool[:, slow])]]


def finish_batch(
    task: Task,
    theta: np.ndarray,
    is_matched: np.ndarray,
    used: np.ndarray,
    rng: np.random.Generator,
    fast_pool: np.ndarray | None = None,
) -> dict[str, LabelledArray]:
    """Move points to the pool's nearest candidates, and add the seeds and the fast draws.

    Args:
        task: Gives the prior, and any matched seed or pool of candidates.
        theta: (proposal, parameter).
        is_matched: (proposal,) of bool: those that take the matched seed.
        used: The rows of `theta` that the store has already, (simulation, parameter).
        rng: For the fast draws.
        fast_pool: Rows of `theta` from which the fast draws are taken; by default they follow the prior.

    Returns:
        `proposals`; with a matched seed, `proposal_matched`; and with fast parameters, `proposal_fast`.
    """
    space, theta = task.space, theta.copy()
    is_slow = np.array([name not in space.fast for name in space.names])
    if task.candidates is not None and len(theta):
        theta[:, is_slow] = _select_nearest(theta[:, is_slow], list_unused_candidates(task, used)[:, is_slow])
    elif is_matched.any():
        # A hidden parameter acts as noise, which cancels only between simulations that share its value.
        is_hidden = np.array([name not in space.inferred for name in space.names])
        theta[np.ix_(is_matched, is_hidden)] = sample_prior_sobol(space, 1, task.seed)[0, is_hidden]
    arrays: dict[str, LabelledArray] = {"proposals": (("proposal", "parameter"), theta)}
    if task.matched_seed is not None:
        arrays["proposal_matched"] = (("proposal",), is_matched.astype(np.uint8))
    if space.fast:
        shape = (len(theta), task.fast_draws, len(space.fast))
        pool = sample_prior_sobol(space, max(shape[0] * shape[1], 1), rng) if fast_pool is None else fast_pool
        draws = np.resize(pool[:, ~is_slow], shape)
        theta[:, ~is_slow] = draws[:, 0]
        arrays["proposal_fast"] = (("proposal", "fast_draw", "fast_parameter"), draws)
    return arrays


def _select_nearest(points: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Return a different row of the pool for each point. A point that is in the pool keeps its row."""
    if len(pool) < len(points):
        raise LearnerError(
            f"acquisition.candidates has {len(pool)} unused rows inside the prior, and the next batch needs "
            f"{len(points)}; lower the budget, or add candidates"
        )
    scale, indices = pool.std(0) + 1e-300, np.empty(len(points), int)
    separations = distance.cdist(points / scale, pool / scale, "sqeuclidean")
    for row in np.argsort(separations.min(1), kind="stable"):
        indices[row] = np.argmin(separations[row])
        separations[:, indices[row]] = np.inf
    return pool[indices]
