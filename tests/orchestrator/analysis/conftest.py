"""A fitted suite of a linear problem, with independent posteriors of width SIGMA for `a` and `b`."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import Campaign

SIGMA = 0.1
SLOPES = np.array([[1, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 0]]) / SIGMA / np.sqrt(2)
FEATURE_NAMES = ["x/ell=10", "y/ell=10", "x/ell=100", "y/ell=100", "noise_0", "noise_1"]
OBSERVED = np.array([0.3, -0.2]) @ SLOPES + [1, 0, -1, 0, 0.5, -0.5]
"""The two features that measure `a` disagree, so that `a` is 0.3 + √2 SIGMA without the second."""


def make_config(directory, **keys):
    np.savetxt(directory / "observed.txt", OBSERVED)
    return {
        "parameters": {"a": {"uniform": [-1, 1]}, "b": {"uniform": [-1, 1]}, "c": 2.5},
        "observation": {"vector": str(directory / "observed.txt"), "feature_names": FEATURE_NAMES},
        "budget": {"simulations": 0},
        "learner": {"compressors": ["score"], "radius": 4},
    } | keys


def fit_in_process(store, config):
    lensloop.import_simulations(store, store.parent / "suite.npz", config=config)
    campaign = Campaign.open(store)
    campaign.ensure_schedule(worker_count=1)
    learner = SimpleNamespace(run_request=lambda request: request.compute_result())
    while step := campaign.get_next_step():
        campaign.add_round(step, campaign.fit_round(step, learner))
    campaign.close("finished")


@pytest.fixture(scope="session")
def fitted_suite(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("analysis"), np.random.default_rng(0)
    theta = np.r_[rng.uniform(-1, 1, (60, 2)), rng.normal([0.3, -0.2], 0.2, (240, 2))]
    summary = theta @ SLOPES + rng.standard_normal((len(theta), 6))
    np.savez(directory / "suite.npz", a=theta[:, 0], b=theta[:, 1], seed=np.arange(len(theta)), summary=summary)
    fit_in_process(directory / "run.zarr", make_config(directory))
    return directory


@pytest.fixture
def problem(fitted_suite, tmp_path):
    """A private copy of the store, the problem's constants, and a function that refits it with other config keys."""
    store = shutil.copytree(fitted_suite, tmp_path / "copy") / "run.zarr"
    return SimpleNamespace(
        store=store,
        sigma=SIGMA,
        slopes=SLOPES,
        observed=OBSERVED,
        feature_names=FEATURE_NAMES,
        refit=lambda **keys: fit_in_process(store, make_config(store.parent, **keys)),
    )
