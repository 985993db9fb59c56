"""A built-in simulator's store resumes in a later release, unless the version of its model has changed."""

import importlib.metadata
import tarfile
from dataclasses import replace

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import read_stored_config
from lensloop.simulators.registry import MODELS
from lensloop.simulators.runner import create_survey_simulator
from lensloop.storage.reader import Store
from tests.support import cases


@pytest.fixture
def released_store(tmp_path, monkeypatch):
    """A lognormal run of 18 simulations that release 0.1.0 wrote, opened by a release with another version."""
    with tarfile.open(cases.ROOT / "tests/storage/formats/1-built-in.tar.xz") as archive:
        archive.extractall(tmp_path)
    get_version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.0" if name == "lensloop" else get_version(name))
    return tmp_path / "run.zarr"


def test_released_store_resumes_with_larger_budget(released_store, address):
    before = lensloop.open(released_store).simulations.load()
    run = lensloop.resume(released_store, simulations=20, workers=1, address=address)
    assert run.status()["simulations"]["done"] == 20
    assert run.simulations.isel(simulation=slice(18)).identical(before)


def test_changed_model_version_is_refused(released_store, monkeypatch):
    monkeypatch.setitem(MODELS, "lognormal", replace(MODELS["lognormal"], version=2))
    with pytest.raises(lensloop.BAD_INPUT, match="the version of the simulator model changed from '1' to '2'"):
        lensloop.resume(released_store, simulations=20)


def test_released_store_keeps_its_spectrum_under_its_own_config(released_store, tmp_path):
    config, row = tmp_path / "run.toml", lensloop.open(released_store).simulations.isel(simulation=0).load()
    # The two imports apply the config to the released store, and to a new store that receives its rows.
    lensloop.import_simulations(tmp_path / "copy.zarr", released_store, config=config)
    lensloop.import_simulations(released_store, tmp_path / "copy.zarr", config=config)
    params = dict(zip(("omega_m", "sigma_8"), row.theta.values.tolist(), strict=True))
    for store in (released_store, tmp_path / "copy.zarr"):
        spec = read_stored_config(Store(store)).simulator_spec
        np.testing.assert_allclose(create_survey_simulator(spec)(params, int(row.seed)), row.summary, rtol=1e-4)
    default_spec = replace(spec, table=spec.table | {"spectrum": None})
    assert not np.allclose(create_survey_simulator(default_spec)(params, int(row.seed)), row.summary, 1e-3, 0)

    cases.replace_text(config, "[simulator]", '[simulator]\nspectrum = "hmcode"')
    with pytest.raises(lensloop.BAD_INPUT, match="spectrum changed from 'halofit' to 'hmcode'"):
        lensloop.resume(released_store, config=config)
