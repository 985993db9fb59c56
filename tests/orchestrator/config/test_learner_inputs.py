"""`learner.covariance`, `learner.parameters_of_interest` and `acquisition.candidates`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lensloop
from lensloop.orchestrator.campaign import read_stored_config
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.covariance import validate_covariance
from tests.support import cases
from tests.support.local_runs import local_learner, run_locally  # noqa: F401

COVARIANCE_KEYS = '[learner]\ncovariance = "covariance.txt"'
CANDIDATE_KEYS = '[acquisition]\ncandidates = "runs.csv"'
POINTS = np.random.default_rng(0).uniform(-1, 1, (24, 2))


def write_covariance_case(directory, text):
    config = cases.write_case(directory, keys=COVARIANCE_KEYS)
    (directory / "covariance.txt").write_text(text)
    return config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0\n0 1\n", "is for 2 features, but the data vector has 3"),
        ("1 0 0\n0 1 0\n", "2 rows of 3 columns"),
        ("1 0 0\n0.5 1 0\n0 0 1\n", "not symmetric: row 1, column 2"),
        ("1 1 0\n1 1 0\n0 0 1\n", "not positive definite"),
        ("1 0 -1\n", "variance in row 3 is -1"),
        ("1 0 0\n0 nan 0\n0 0 1\n", "row 2, column 2 is nan"),
    ],
)
def test_invalid_covariance_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=f"learner.covariance: .*{message}"):
        load_config(write_covariance_case(tmp_path, text))


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(-30, 30), min_size=2, max_size=6))
def test_definiteness_does_not_depend_on_units(exponents):
    scale, size = np.outer(*[10.0 ** np.array(exponents)] * 2), len(exponents)
    np.testing.assert_allclose(validate_covariance((np.eye(size) + 1) * scale, "") / scale, np.eye(size) + 1)
    with pytest.raises(SimulatorError, match="not positive definite"):
        validate_covariance(scale, "")


@pytest.mark.usefixtures("local_learner")
def test_covariance_is_stored_and_its_content_is_part_of_fit_digest(tmp_path):
    config = write_covariance_case(tmp_path, "# variances\n1\n2\n3\n")
    lensloop.propose(tmp_path / "run.zarr", tmp_path / "batch.txt", config=config)
    stored = read_stored_config(lensloop.open(tmp_path / "run.zarr").store)
    np.testing.assert_equal(stored.task.covariance, np.diag([1.0, 2, 3]))
    assert stored.question == load_config(write_covariance_case(tmp_path, "1,0,0\n0,2,0\n0,0,3\n")).question
    assert stored.question != load_config(write_covariance_case(tmp_path, "1 2 4\n")).question


def test_unknown_parameter_of_interest_is_refused(tmp_path):
    with pytest.raises(InputError, match="parameters_of_interest: c is not an inferred"):
        load_config(cases.write_case(tmp_path, keys='[learner]\nparameters_of_interest = ["a", "c"]'))


def write_candidate_case(directory, budget):
    """Write `POINTS` as a spreadsheet would, with one row again, one outside the prior and one at another `c`."""
    rows = [(a, b, 2.5) for a, b in POINTS.tolist()]
    rows += [rows[0], (1.5, 0.0, 2.5), (0.0, 0.0, 3.0)]
    lines = [f"{index},run {index},{b!r},{a!r},{c},{'' if index % 2 else 1.5}" for index, (a, b, c) in enumerate(rows)]
    config = cases.write_case(directory, budget=budget, keys=CANDIDATE_KEYS)
    (directory / "runs.csv").write_text(
        "\n".join([",,Parameters,,,", "Serial Number,Name,B,A,c,Hours", *lines, ",,,,,\n"])
    )
    return config


@pytest.mark.usefixtures("local_learner")
def test_run_uses_each_candidate_once_at_full_precision(tmp_path):
    run = run_locally(write_candidate_case(tmp_path, 24), tmp_path / "run.zarr")
    assert sorted(run.simulations.theta.values.tolist()) == sorted(POINTS.tolist())
    with pytest.raises(InputError, match="has 0 unused rows inside the prior; expected a budget of at most 24"):
        lensloop.resume(tmp_path / "run.zarr", simulations=25)


def test_budget_above_pool_is_refused_before_store_exists(tmp_path):
    with pytest.raises(InputError, match="has 24 unused rows"):
        lensloop.propose(tmp_path / "run.zarr", tmp_path / "batch.txt", config=write_candidate_case(tmp_path, 25))
    assert not (tmp_path / "run.zarr").exists()


@pytest.mark.usefixtures("local_learner")
def test_propose_skips_candidates_that_were_imported_with_fewer_digits(tmp_path):
    config, store = write_candidate_case(tmp_path, 4), tmp_path / "run.zarr"
    table = np.c_[POINTS[:20], np.random.default_rng(1).random((20, 3))]
    np.savetxt(tmp_path / "suite.txt", table, "%g", header="a b x1 x2 x3")
    lensloop.import_simulations(store, tmp_path / "suite.txt", config=config)
    lensloop.propose(store, tmp_path / "batch.txt")
    assert sorted(np.loadtxt(tmp_path / "batch.txt", skiprows=1)[:, :2].tolist()) == sorted(POINTS[20:].tolist())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,x\n0.1,0.2\n", "has no column b"),
        ("a,b\n0.1,0.2\n0.3,\n0.1,0.4\n", "line 3"),
        ("a,b\n2,3\n", "no row inside"),
    ],
)
def test_invalid_candidates_are_refused(tmp_path, text, message):
    config = write_candidate_case(tmp_path, 1)
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=f"acquisition.candidates: .*{message}"):
        load_config(config)
