"""Score the learner on a task of Lueckmann et al. 2021, by their classifier two-sample test.

TASKS.py has `TASKS[name] = (simulate(theta, rng), parameters, half-width of the prior)` and
`two_sample_accuracy(reference, samples)`. DATA.npz has `observed` and `reference`, with a row for each observation.
"""

import argparse
import json
from pathlib import Path

import driver
import numpy as np
from problem import load_module

from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Task

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", metavar="TASKS.py")
    parser.add_argument("data", metavar="DATA.npz", type=Path, help="named after the task")
    parser.add_argument("simulations", type=int)
    parser.add_argument("--first", type=int, default=0, help="the index of the first observation")
    options = parser.parse_args()
    module, data, scores = load_module(options.tasks), np.load(options.data), []
    draw, size, bound = module.TASKS[options.data.stem]
    space = ParameterSpace({f"p{i + 1}": Parameter(uniform=(-bound, bound)) for i in range(size)})

    def simulate(params, seed):
        return draw(np.array(list(params.values())), np.random.default_rng(seed))

    cases = list(enumerate(zip(data["observed"], data["reference"], strict=True)))
    for case, (observed, reference) in cases[options.first :]:
        run = driver.run_rounds(Task(space, observed, case), simulate, options.simulations)
        scores.append(module.two_sample_accuracy(reference, run.draw_samples(len(reference))))
        check = run.records[-1].attrs["check"]
        row = {"case": case, "score": scores[-1], "cpu": run.cpu_seconds, "coverage": check["coverage"]["passed"]}
        print(json.dumps(row), flush=True)
    print(f"mean {np.mean(scores):.3f}")
