"""The loop in one process, without Ray or a store, so that the learner's own CPU time can be measured."""

import time
from dataclasses import dataclass

import numpy as np
from problem import BIAS_WIDTH, OMEGA_M, S_8

from lensloop.learners.acquisition.proposals import design_batch
from lensloop.learners.data.batches import compute_batch_sizes
from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Record, Simulations, Task
from lensloop.learners.round import learn_round

MATCHED_SEED = 0
PENDING_ROW_COUNT = 4
"""Rows still running when a batch is chosen, as with two workers."""


@dataclass
class BenchmarkRun:
    task: Task
    simulations: Simulations
    records: list[Record]
    cpu_seconds: float

    def draw_samples(self, count=40_000):
        return Posterior(self.task.space, self.records[-1].arrays, self.records[-1].attrs).sample(count)


def make_lensing_space(names):
    entries = {"omega_m": Parameter(uniform=OMEGA_M), "sigma_8": Parameter(uniform=(0.2, 1.9))}
    for name in names[2:]:
        entries[name] = Parameter(uniform=(-3, 3)) if name == "a_ia" else Parameter(normal=(0, BIAS_WIDTH))
    return ParameterSpace(entries | {"s_8": Parameter(bounds=S_8)})


def run_rounds(task, simulate, budget, sizes=None, cheap=None, summarise=None):
    """Run a whole campaign.

    `simulate(params, seed)` gives a vector or rows, with NaN for a failure; so does `cheap`, `task.cheap_ratio` times
    as often. With fast parameters it gives maps, which `summarise(maps, params, seed)` turns into a vector.
    """
    space, factor, pending_count = task.space, 1 + task.cheap_ratio, min(PENDING_ROW_COUNT, budget // 8)
    if sizes is None:
        ends = np.cumsum(compute_batch_sizes(budget, len(space.inferred) - len(space.fast)))[:-1] + pending_count
        sizes = np.diff([0, *ends[ends < budget - 1], budget]).tolist()
    is_cheap = np.concatenate([np.arange(size * factor) >= size for size in sizes])
    batch = design_batch(task, sizes[0] * factor, np.random.default_rng(task.seed), np.empty((0, len(space.names))))
    theta, seeds, fast, rows, records, cpu_seconds = [], [], [], [], [], 0.0
    for size in [*sizes[1:], 0]:
        for index, point in enumerate(batch["proposals"][1]):
            is_matched = task.matched_seed is not None and batch["proposal_matched"][1][index]
            seeds.append(task.matched_seed if is_matched else MATCHED_SEED + 1 + len(theta))
            seed = [task.seed, 11, seeds[-1]]
            result = (cheap if is_cheap[len(theta)] else simulate)(space.get_parameter_values(point), seed)
            if space.fast:
                fast.append(batch["proposal_fast"][1][index])
                draws = (dict(zip(space.fast, values, strict=True)) for values in fast[-1])
                result = [summarise(result, draw, [*seed, 1 + rank]) for rank, draw in enumerate(draws)]
            theta.append(point)
            rows.append(np.atleast_2d(result))
        done, start = len(theta) - pending_count * (size > 0), time.process_time()
        summary = np.array(rows[:done])
        simulations = Simulations(
            np.array(theta[:done]),
            summary,
            np.isfinite(summary).all(2).sum(1),
            is_cheap[:done],
            np.array(seeds[:done]),
            np.array(fast[:done]) if fast else None,
        )
        previous = records[-1] if records else None
        records.append(
            learn_round(task, simulations, np.array(theta)[done:], size * factor, previous, np.array(seeds[done:]))
        )
        cpu_seconds, batch = cpu_seconds + time.process_time() - start, records[-1].arrays
    return BenchmarkRun(task, simulations, records, cpu_seconds)
