"""A learner that takes milliseconds, for tests of the loop: it averages the points nearest the observation.

Its proposals depend on every argument, so a run that passes a different one goes another way.
"""

import os
import signal
import zlib
from pathlib import Path

import numpy as np

from lensloop.learners.records import Record


def sample_prior_sobol(space, count, seed):
    low, high = np.array([space.ranges[name] for name in space.names]).T
    return np.random.default_rng(seed).uniform(low, high, (count, len(low)))


def make_check(names, simulation_count, error, failure_count=0):
    """Return the `check` of a fit that is healthy, except for `error`, in σ for each of `names`, and failures."""
    return {
        "coverage": {"passed": True, "p_value": 0.5, "tests": {"credible_regions": 0.5}},
        "fit": {"passed": True, "p_value": 0.4, "chi_squared": 42.0, "expected": 40.0},
        "method": {"name": "grid", "passed": True},
        "errors": dict.fromkeys(names, error),
        "parameters_of_interest": list(names),
        "disagreement": error,
        "converged": bool(error < 0.3),
        "near_failures": {"failed": failure_count, "total": simulation_count + failure_count},
        "matched": {"simulations": 0, "correlation": 0.0},
        "outliers": [],
        "redrawn_nuisance": [],
        "approximate_covariance": None,
        **dict.fromkeys(("simulations", "seeds", "points"), simulation_count),
        **dict.fromkeys(("failure_mass", "outside_mass", "repeated_noise", "undeclared_seeds"), 0),
    }


def kill_first_attempt(round_name):
    """If STUB_LEARNER_KILL_LOG names a file that lacks `round_name`, add the name to it and kill this process."""
    if path := os.environ.get("STUB_LEARNER_KILL_LOG"):
        with Path(path).open("a+") as log:
            log.seek(0)
            if round_name not in log.read().split():
                print(round_name, file=log, flush=True)
                signal.raise_signal(signal.SIGKILL)


def learn_round(task, simulations, pending, batch, previous, pending_seeds=None):
    kill_first_attempt(f"rows-{len(simulations.theta) + len(pending)}")
    good = simulations.realisations > 0
    theta, summary = simulations.theta[good], simulations.summary[good, 0]
    before = previous.arrays["proposals"][1] if previous else np.zeros(0)
    digest = zlib.crc32(b"".join(part.tobytes() for part in (theta, summary, good, pending, before, task.observed)))
    proposals = sample_prior_sobol(task.space, batch, [task.seed, digest])
    arrays = {"proposals": (("proposal", "parameter"), proposals)}
    if task.matched_seed is not None or task.space.fast or task.candidates is not None:
        from lensloop.learners.acquisition.proposals import finish_batch

        for part in (simulations.seeds, pending_seeds, simulations.realisations, simulations.summary, simulations.fast):
            digest = zlib.crc32(b"" if part is None else part.tobytes(), digest)
        rng, used = np.random.default_rng(digest), np.concatenate([simulations.theta, pending])
        is_matched = (rng.random(batch) < 0.5) & (task.matched_seed is not None)
        arrays = finish_batch(task, sample_prior_sobol(task.space, batch, rng), is_matched, used, rng)
    if len(theta) < 8:
        return Record(arrays, {})
    near = theta[np.argsort(np.square(summary - task.observed).sum(axis=1), kind="stable")[:8]]
    posterior = {
        name: {"mean": float(column.mean()), "std": float(column.std())}
        for name, column in zip(task.space.names, near.T, strict=True)
    }
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    check = make_check(task.space.names, len(theta), 10 / len(theta), int(np.sum(~good)))
    attrs = {"posterior": posterior, "check": check, "axes": [], "compressor": "stub", "members": [], "trials": []}
    return Record(arrays, attrs | {"disagreement": check["disagreement"], "gpus": gpus})
