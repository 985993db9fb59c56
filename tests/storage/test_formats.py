"""A store of each released format, written by tests/support/golden_store.py, reads unchanged and resumes."""

import json
import tarfile

import numpy as np
import pytest

import lensloop
from lensloop.storage.layout import FORMAT
from tests.support import cases, golden_store


@pytest.fixture(params=range(1, FORMAT + 1))
def store(request, tmp_path):
    with tarfile.open(golden_store.DIRECTORY / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "run.zarr"


def test_released_store_returns_reference_values(store, tmp_path):
    actual, expected = golden_store.read_reference_values(store), json.loads((tmp_path / "facts.json").read_text())
    np.testing.assert_allclose(actual.pop("log_likelihood"), expected.pop("log_likelihood"), rtol=1e-3, atol=1e-3)
    assert actual == expected
    lensloop.export(store, tmp_path / "chain", 4000)
    s_8 = expected["status"]["posterior"]["s_8"]
    assert abs(np.loadtxt(tmp_path / "chain.txt")[:, -1].mean() - s_8["mean"]) < 0.1 * s_8["std"]


def test_released_store_resumes_from_last_round(store, tmp_path):
    run = lensloop.open(store)
    rows, rounds = run.simulations.load(), run.status()["round"]
    cases.replace_text(tmp_path / "run.toml", "simulations = 18", "simulations = 22")
    assert lensloop.propose(store, tmp_path / "batch.txt", config=tmp_path / "run.toml") == 2
    assert run.simulations.isel(simulation=slice(-2)).identical(rows)
    assert run.status()["round"] == rounds + 1 and run.posterior.std["s_8"] < 0.05
