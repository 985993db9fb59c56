"""Run the learner on cases of a lensing problem, and print a line of JSON for each. `table.py` summarises them."""

import argparse
import json
import zlib

import driver
import negative_controls
import numpy as np
from problem import load_problem
from scores import score_posterior

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.records import Task
from lensloop.learners.settings import AcquisitionSettings


def compute_credibility(run, truth, samples):
    """Return the posterior mass with a higher density than `truth`. The prior is flat, so the likelihood suffices."""
    values = Likelihood(run.task.space, run.records[-1], run.task.observed).log_prob(
        np.vstack([list(truth.values()), samples[:2000, :2]])
    )
    return float(np.mean(values[1:] > values[0]))


def inject_failures(simulate, failure_rate):
    """Return a simulator that gives NaN with probability `failure_rate`; the learner treats all failures alike."""
    return lambda params, seed: (
        simulate(params, seed) * (np.nan if np.random.default_rng([5, *seed]).random() < failure_rate else 1)
    )


def make_cheap_simulator(problem, kind):
    """`wrong` is 10% low in the first band and 10% high in the last. `useless` ignores its parameters."""
    fiducial = problem.observation(0)[0]
    if kind == "useless":
        return lambda params, seed: problem.simulate(fiducial, seed)
    tilt = np.linspace(0.9, 1.1, len(problem.modes))[:, None]
    return lambda params, seed: (tilt * problem.simulate(params, seed).reshape(len(tilt), -1)).ravel()


def make_covariance(problem, kind):
    """`forecast` is the problem's own approximation. `wrong` is 5 times that, with shuffled correlations."""
    covariance = problem.compute_approximate_covariance()
    if kind == "forecast":
        return covariance
    scale, order = np.sqrt(np.diag(covariance)), np.random.default_rng(0).permutation(len(covariance))
    return 5 * (covariance / np.outer(scale, scale))[np.ix_(order, order)] * np.outer(scale, scale)


def unmatch_noise(simulate):
    """Return a simulator whose noise changes with the point, whatever the seed."""
    return lambda params, seed: simulate(params, [*seed, zlib.crc32(repr(params).encode())])


def score_case(problem, case, options):
    truth, observed = problem.observation(case)
    task = Task(
        driver.make_lensing_space(problem.names),
        observed,
        case,
        acquisition=AcquisitionSettings(rule=options.rule),
        covariance=make_covariance(problem, options.covariance) if options.covariance else None,
        matched_seed=driver.MATCHED_SEED if options.matched else None,
        cheap_ratio=options.ratio * bool(options.cheap),
    )
    simulate = inject_failures(problem.simulate, options.faults)
    simulate = unmatch_noise(simulate) if options.matched == "wrong" else simulate
    cheap = make_cheap_simulator(problem, options.cheap) if options.cheap else None
    run = driver.run_rounds(task, simulate, options.simulations, cheap=cheap)
    samples, check = run.draw_samples(), run.records[-1].attrs["check"]
    row = score_posterior(problem, observed, samples) | {"cpu": run.cpu_seconds, "converged": check["converged"]}
    row["error"] = check["errors"]["s_8"]
    row["passed"] = {"coverage": check["coverage"]["passed"], "fit": check["fit"]["passed"]}
    if options.sabotage:
        row["passed"] |= negative_controls.run_negative_controls(run, len(problem.modes))
    return row | ({} if options.nuisance else {"credibility": compute_credibility(run, truth, samples)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", help="narrow, wide, deep, or FILE.py:ARGUMENT")
    parser.add_argument("simulations", type=int)
    parser.add_argument("--cases", type=int, default=16)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--rule", default="expected_gain")
    parser.add_argument(
        "--matched", choices=["right", "wrong"], help="match seeds, where noise does or does not cancel"
    )
    parser.add_argument("--covariance", choices=["forecast", "wrong"], help="give an approximate covariance")
    parser.add_argument("--nuisance", action="store_true", help="add alignments and a shear bias for each bin")
    parser.add_argument("--faults", type=float, default=0, help="the fraction of simulations that fail")
    parser.add_argument("--cheap", choices=["wrong", "useless"], help="add a cheap simulator")
    parser.add_argument("--ratio", type=int, default=15, help="cheap simulations for each expensive one")
    parser.add_argument("--sabotage", action="store_true", help="also run the checks' negative controls")
    options = parser.parse_args()
    problem = load_problem(options.problem, options.nuisance)
    extras = [
        f"{name} {value}" for name in ("matched", "covariance", "faults", "cheap") if (value := getattr(options, name))
    ]
    label = {
        "problem": options.problem.rpartition(":")[2] + options.nuisance * " with nuisance",
        "method": ", ".join([options.rule, *extras]),
        "simulations": options.simulations,
    }
    for case in range(options.first, options.first + options.cases):
        print(json.dumps(label | {"case": case} | score_case(problem, case, options)), flush=True)
