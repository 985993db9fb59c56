"""Utilisation and accuracy of 16 workers when 1% of simulations take 30 times longer, on a simulated clock.

    python -m benchmarks.reliability.stragglers utilisation [--trials 40]
    python -m benchmarks.reliability.stragglers accuracy [--trials 16] [--problem wide] [--budget 256]

`accuracy` fits the rounds that the driver chose with the real learner, and compares the final posterior with that of
the same case when each round waits for its stragglers.
"""

import argparse
import contextlib
import importlib
import itertools
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import stats

from lensloop.learners.posterior.stored import Posterior
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from lensloop.storage.outcome import Outcome
from tests.support import cases
from tests.support.schedule_model import compute_queue_utilisation, sample_durations, simulate_run

WORKER_COUNT = 16
FIT_SECONDS = 1.0


class PowerLawProblem:
    """Three band powers with 5% Gaussian noise. With so few features, runs differ little by chance."""

    names = ("omega_m", "sigma_8")

    def compute_mean(self, theta):
        omega_m, sigma_8 = theta[..., :1], theta[..., 1:]
        return (sigma_8 * (omega_m / 0.3) ** 0.5) ** 2.5 * np.array([0.3, 1, 3]) ** omega_m + 0.1

    def simulate(self, params, seed):
        mean = self.compute_mean(np.array([params[name] for name in self.names]))
        return np.random.default_rng(seed).normal(mean, 0.05 * mean)

    def observation(self, case):
        truth = {"omega_m": 0.3, "sigma_8": 0.8}
        return truth, self.simulate(truth, [7, case])

    def log_posterior(self, theta, observed):
        mean = self.compute_mean(theta)
        return stats.norm.logpdf(observed, mean, 0.05 * mean).sum(axis=1)


def print_utilisation(trial_count):
    print("| Budget | Seconds a simulation | Plain queue | Waiting for stragglers | lensloop | Ratio to the queue |")
    for budget, seconds in itertools.product((256, 1024), (1, 3600)):
        rng, utilisations = np.random.default_rng(0), []
        for _ in range(trial_count):
            durations = sample_durations(rng, budget, seconds)
            runs = [simulate_run(durations, WORKER_COUNT, FIT_SECONDS, None, detects) for detects in (False, True)]
            utilisations.append([compute_queue_utilisation(durations, WORKER_COUNT), *(r.utilisation for r in runs)])
        queue, waiting, detecting = np.mean(utilisations, axis=0)
        print(f"| {budget} | {seconds} | {queue:.1%} | {waiting:.1%} | {detecting:.1%} | {detecting / queue:.2f} |")


def fit_rounds(config, simulate, rounds):
    """Return posterior samples of a run of `config` that has the `DueRound`s `rounds`, with the learner in-process."""
    learner = SimpleNamespace(run_request=lambda request: request.compute_result())
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(Campaign.create(Path(directory, "run.zarr"), config)) as campaign,
    ):
        campaign.ensure_schedule(WORKER_COUNT)
        space = config.config.space
        for step, skipped_rows in rounds:
            record = campaign.fit_round(step, learner, skipped_rows)
            campaign.add_round(step, record, skipped_rows)
            theta, seeds = campaign.columns["theta"], campaign.columns["seed"]
            vectors = {
                row: simulate(space.get_parameter_values(theta[row]), seeds[row]) for row in campaign.pending_rows
            }
            campaign.commit_outcomes([Outcome(row, vector[None]) for row, vector in vectors.items()])
    return Posterior(space, record.arrays, record.attrs).sample(40_000)


def print_accuracy(trial_count, problem_name, budget):
    sys.path.append(str(cases.ROOT / "benchmarks" / "learning"))  # Its scripts import each other by bare name.
    problems, scores = map(importlib.import_module, ("problem", "scores"))
    problem = problems.load_problem(problem_name) if problem_name else PowerLawProblem()
    rng, distances = np.random.default_rng(0), []
    parameters = {"omega_m": {"uniform": problems.OMEGA_M}, "sigma_8": {"uniform": (0.2, 1.9)}}
    parameters["s_8"] = {"bounds": problems.S_8}
    for case in range(trial_count):
        runs = []
        while not runs or runs[0].rounds == runs[1].rounds:  # A run that skips no row would only dilute the result.
            durations = sample_durations(rng, budget, 3600)
            runs = [simulate_run(durations, WORKER_COUNT, FIT_SECONDS, None, detects) for detects in (False, True)]
        observed = problem.observation(case)[1]
        tables = {"parameters": parameters, "observation": {"vector": observed}, "budget": {"simulations": budget}}
        config = load_config(tables | {"seed": case}, runs_here=False)
        samples = [fit_rounds(config, problem.simulate, run.rounds) for run in runs]
        distances.append([scores.score_posterior(problem, observed, draws)["distance"] for draws in samples])
        print(f"case {case}: total variation {distances[-1][0]:.3f} waiting, {distances[-1][1]:.3f} not", flush=True)
    (waiting, detecting), differences = np.mean(distances, axis=0), np.diff(distances)[:, 0]
    error = differences.std(ddof=1) / np.sqrt(trial_count)
    print(f"mean {waiting:.3f} waiting, {detecting:.3f} not; difference {differences.mean():+.3f} ± {error:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["utilisation", "accuracy"])
    parser.add_argument("--trials", type=int)
    parser.add_argument("--problem", help="a problem of benchmarks/learning/problem.py; by default a power law")
    parser.add_argument("--budget", type=int, default=256)
    options = parser.parse_args()
    if options.measurement == "utilisation":
        print_utilisation(options.trials or 40)
    else:
        print_accuracy(options.trials or 16, options.problem, options.budget)


if __name__ == "__main__":
    main()
