"""The Bayes factor for w = −1 on a two-stage problem, against the Savage–Dickey ratio of its exact posterior.

PROBLEM.py defines `NAMES`, `SLOW`, `FAST`, the priors `UNIFORM` and `NORMAL_WIDTHS`, and `StagedProblem`, with
`simulate_slow`, `simulate_fast`, `make_observation(case)` and the exact samples `load_reference(case)`.
"""

import argparse
import importlib
import sys
from pathlib import Path

import numpy as np

from lensloop.learners.acquisition.proposals import design_batch
from lensloop.learners.analysis.prior_change import change_prior, override_priors
from lensloop.learners.data.batches import compute_batch_sizes
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.round import learn_round

FAST_DRAW_COUNT = 32
WINDOW_WIDTH = 0.1
"""Of w, over which the exact posterior's density is averaged."""


def make_space(module):
    """Return the problem's prior, whose second row of `UNIFORM` bounds S8."""
    priors = [{"uniform": tuple(row)} for row in module.UNIFORM] + [{"normal": (0, w)} for w in module.NORMAL_WIDTHS]
    entries = {
        name: Parameter(**prior, fast=name in module.FAST) for name, prior in zip(module.NAMES, priors, strict=True)
    }
    return ParameterSpace(
        entries | {"sigma_8": Parameter(uniform=(0.3, 1.6)), "s_8": Parameter(bounds=priors[1]["uniform"])}
    )


def run_loop(task, problem, budget):
    """Run the rounds of `task` on `problem` in this process, with `budget` slow simulations. Return the last."""
    sizes, names = compute_batch_sizes(budget, len(task.space.inferred)), task.space.names
    batch, record, rows = (
        design_batch(task, sizes[0], np.random.default_rng(task.seed), np.empty((0, len(names)))),
        None,
        [],
    )
    for size in [*sizes[1:], 0]:
        for theta, draws in zip(batch["proposals"][1], batch["proposal_fast"][1], strict=True):
            maps = problem.simulate_slow(dict(zip(names, theta, strict=True)), [task.seed, len(rows)])
            vectors = [
                problem.simulate_fast(maps, dict(zip(task.space.fast, draw, strict=True)), [task.seed, len(rows), i, 1])
                for i, draw in enumerate(draws)
            ]
            rows.append((theta, vectors, draws))
        theta, summary, fast = map(np.array, zip(*rows, strict=True))
        simulations = Simulations(theta, summary, np.full(len(rows), FAST_DRAW_COUNT), None, np.arange(len(rows)), fast)
        record = learn_round(task, simulations, theta[:0], size, record)
        batch = record.arrays
    return record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", metavar="PROBLEM.py", type=Path)
    parser.add_argument("simulations", type=int)
    parser.add_argument("--cases", type=int, nargs="+", default=[0, 1, 2, 3])
    options = parser.parse_args()
    sys.path.insert(0, str(options.problem.parent))
    module = importlib.import_module(options.problem.stem)
    problem, space = module.StagedProblem(), make_space(module)
    for case in options.cases:
        task = Task(space, problem.make_observation(case)[1], case, fast_draws=FAST_DRAW_COUNT)
        fit = run_loop(task, problem, options.simulations)
        result = change_prior(space, fit, task.observed, override_priors(space, {"w": -1.0})).attrs
        w = problem.load_reference(case)[:, module.NAMES.index("w")]
        exact = np.log(np.mean(abs(w + 1) < WINDOW_WIDTH / 2) / WINDOW_WIDTH * np.ptp(space.ranges["w"]))
        print(
            f"case {case}: ln B = {result['log_bayes_factor']:+.3f} ± {result['log_bayes_factor_error']:.3f}, "
            f"exact {exact:+.3f}; {result['outside_mass']:.1%} outside the trained region",
            flush=True,
        )


if __name__ == "__main__":
    main()
