"""The learner's memory: over 50 rounds, or for one round of a given size."""

import argparse
import resource
import time

import driver
import numpy as np
import psutil
from problem import load_problem

from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.round import learn_round


def measure_many_rounds(round_count=50, batch_size=20):
    problem, resident_megabytes = load_problem("wide"), []

    def simulate(params, seed):
        resident_megabytes.append(psutil.Process().memory_info().rss / 1e6)
        return problem.simulate(params, seed)

    driver.run_rounds(
        Task(driver.make_lensing_space(problem.names), problem.observation(0)[1], 0),
        simulate,
        0,
        [batch_size] * round_count,
    )
    print(
        {
            f"round {index}": f"{resident_megabytes[index * batch_size - 1]:.0f} MB"
            for index in range(10, round_count + 1, 10)
        }
    )


def measure_one_round(simulation_count, feature_count, parameter_count):
    """A linear model, whose exact posterior has a width of 0.05 in every parameter."""
    rng = np.random.default_rng(0)
    space = ParameterSpace({f"p{i}": Parameter(uniform=(-1, 1)) for i in range(parameter_count)})
    slopes = 20 * np.linalg.qr(rng.standard_normal((feature_count, parameter_count)))[0].T
    theta = sample_prior_sobol(space, simulation_count, 0)
    summary = rng.standard_normal((simulation_count, 1, feature_count))
    summary[:, 0] += theta @ slopes
    observed, start = rng.standard_normal(feature_count), time.process_time()
    simulations = Simulations(theta, summary, np.ones(simulation_count, int))
    attrs = learn_round(Task(space, observed, 0), simulations, theta[:0], 0, None).attrs
    mean, width = np.array([[entry["mean"], entry["std"]] for entry in attrs["posterior"].values()]).T / 0.05
    print(
        f"{time.process_time() - start:.0f} CPU s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB; "
        f"width {np.median(width):.2f}, offset {np.sqrt(np.mean((mean - slopes @ observed / 20) ** 2)):.2f}σ;",
        attrs["check"]["method"],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, metavar=("SIMULATIONS", "FEATURES", "PARAMETERS"))
    size = parser.parse_args().size
    measure_one_round(*size) if size else measure_many_rounds()
