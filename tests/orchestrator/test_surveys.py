"""Catalogue input through the commands, and storage of the CNN's input maps."""

import json
import shutil

import numpy as np
import pytest

import lensloop
from lensloop.learners.records import Record
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.history import build_round_request
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config_loading import load_config
from lensloop.simulators.runner import SimulationRunner
from lensloop.storage.outcome import Outcome
from tests.support import cases
from tests.support.inputs.mock_catalogues import make_catalogue

CONFIG = """\
[parameters]
omega_m = { uniform = [0.1, 0.8] }
sigma_8 = { uniform = [0.4, 1.2] }
[simulator]
model = "gaussian"
realisations = 4
[survey]
smail = { z0 = 0.8 }
pixel_arcmin = 2
[summaries]
use = ["power", "cnn"]
[budget]
simulations = 16
[observation]
catalogue = "galaxies.fits"
"""
TABLE = make_catalogue(20_000, halo_count=6)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write("galaxies.fits")
    (tmp_path / "run.toml").write_text(CONFIG)
    return tmp_path / "run.toml"


def test_inspect_reports_survey_and_saves_figure(config, cli):
    code, text, _ = cli("inspect", config)
    assert code == 0 and "20,000 of 20,000 rows" in text and "the axes are verified" in text
    assert (config.parent / "run-inspect.png").stat().st_size > 50_000
    report = json.loads(cli("inspect", config, "--json")[1])
    effective = TABLE["WEIGHT"].sum() ** 2 / np.sum(TABLE["WEIGHT"] ** 2)
    assert report["area_deg2"] == pytest.approx(1, rel=0.1)
    assert report["bins"][0] == pytest.approx(
        {"galaxies_per_arcmin2": effective / 3600, "shape_noise": 0.25, "mean_z": 1.2}, rel=0.1
    )
    assert report["summaries"]["p_value"] < 0.01  # These haloes are far more massive than the fiducial model predicts.


def test_blinded_inspect_detects_b_modes_and_omits_summaries(config):
    config.write_text(f"blind = true\n{CONFIG}trust_signs = true")
    table = make_catalogue(20_000)
    table.write("galaxies.fits", overwrite=True)
    report = lensloop.inspect(config).facts
    assert report["summaries"] is None and report["b_modes"]["p_value"] > 0.01
    table["E1"], table["E2"] = -TABLE["E2"], TABLE["E1"]
    table.write("galaxies.fits", overwrite=True)
    assert lensloop.inspect(config).facts["b_modes"]["p_value"] < 1e-4


def test_wrong_sign_is_rejected_before_store_creation(config, cli):
    config.write_text(CONFIG + "flip_e2 = true")
    code, _, errors = cli("run", config, "--store", "run.zarr")
    assert code == 2 and "flip_e1 = false and flip_e2 = false" in errors
    assert not (config.parent / "run.zarr").exists()


def test_survey_only_catalogue_defines_mock_survey(config):
    real = load_config(config)
    config.write_text(CONFIG + "survey_only = true\nmock = { omega_m = 0.3, sigma_8 = 0.8 }")
    mock = load_config(config)
    assert mock.observed is None and mock.shear is None
    np.testing.assert_array_equal(mock.survey["rotation"][1], real.survey["rotation"][1])


def test_cnn_maps_round_trip_through_store_and_import(config, cli, tmp_path):
    campaign, theta = Campaign.create("run.zarr", load_config(config)), np.array([[0.3, 0.8], [0.2, 0.9], [0.4, 0.7]])
    campaign.ensure_schedule(1)
    campaign.add_round(Step(0, 3), Record({"proposals": (("proposal", "parameter"), theta)}, {}))
    simulation = SimulationRunner(campaign.inputs.simulator_spec, tmp_path)
    results = [simulation.run(campaign.inputs.config.space.get_parameter_values(point), 1, False) for point in theta]
    campaign.commit_outcomes([Outcome(row, summary, maps=maps) for row, (summary, maps, *_) in enumerate(results)])
    campaign.close()
    shutil.rmtree("run.zarr/maps/1")
    assert lensloop.import_simulations("copy.zarr", "run.zarr", config=config).added == 2
    for store, counts in (("run.zarr", [4, 0, 4]), ("copy.zarr", [4, 4])):
        campaign = Campaign.open(store)
        request = build_round_request(campaign.store, campaign.inputs, Step(len(counts), 0))
        done, maps = request.simulations, request.maps
        campaign.close()
        assert request.maps is not None
        assert done.realisations.tolist() == [*map(len, maps.noisy)] == counts
        np.testing.assert_array_equal(maps.noisy[-1], results[-1][1]["network_noisy"])
        assert maps.observed.shape == maps.clean[0].shape[1:]
    assert lensloop.status("run.zarr")["conventions"]["axes"]["verified"]

    np.savetxt("table.txt", np.ones((1, 8)))
    assert "has no maps" in cli("import", "run.zarr", "table.txt")[2]
    cases.replace_text(config, 'catalogue = "galaxies.fits"', 'vector = "table.txt"')
    assert "needs a map" in cli("run", config, "--store", "other.zarr")[2]


def test_covariance_with_map_network_is_reported_as_unused(config, caplog):
    np.savetxt("variances.txt", np.ones(len(load_config(config).feature_names)))
    assert "learner.covariance" not in caplog.text
    cases.replace_text(config, "[budget]", '[learner]\ncovariance = "variances.txt"\n[budget]')
    load_config(config)
    assert 'learner.covariance is not used with the summary "cnn"' in caplog.text
