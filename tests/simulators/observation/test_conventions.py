import numpy as np
import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.observation.conventions import check_conventions, score_conventions
from lensloop.simulators.observation.reader import read_observed_survey
from lensloop.simulators.observation.settings import CatalogueSettings
from lensloop.simulators.settings import ModelSettings, ShearSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey
from lensloop.simulators.survey.noise import ShapeNoise
from tests.support.inputs.mock_catalogues import SMAIL, grid_table, make_catalogue


@pytest.fixture(scope="module")
def lensed_catalogue(tmp_path_factory):
    return grid_table(
        tmp_path_factory.mktemp("lensed_catalogue"), make_catalogue(20_000, halo_count=8), {"pixel_arcmin": 1.5}
    )


def test_correct_convention_is_verified(lensed_catalogue):
    result = check_conventions(lensed_catalogue.survey, lensed_catalogue.shear, ShearSettings())
    assert result["axes"]["verified"] and result["sign"]["verified"]


@pytest.mark.parametrize(
    ("signs", "order", "remedy"),
    [
        ((1, -1), 1, "set flip_e1 = false and flip_e2 = true"),
        ((-1, 1), 1, "set flip_e1 = true and flip_e2 = false"),
        ((-1, -1), 1, "set flip_e1 = true and flip_e2 = true"),
        ((1, 1), -1, "exchange"),
        ((1, -1), -1, "exchange"),
    ],
)
def test_wrong_convention_error_gives_remedy(lensed_catalogue, signs, order, remedy):
    shear = lensed_catalogue.shear[:, ::order] * np.float32(signs)[:, None, None]
    with pytest.raises(SimulatorError, match=remedy):
        check_conventions(lensed_catalogue.survey, shear, ShearSettings())
    assert not check_conventions(lensed_catalogue.survey, shear, ShearSettings(trust_signs=True))["sign"]["verified"]


def test_remedy_accounts_for_configured_flips(lensed_catalogue):
    with pytest.raises(SimulatorError, match="set flip_e1 = false and flip_e2 = false"):
        check_conventions(
            lensed_catalogue.survey,
            lensed_catalogue.shear * np.float32([1, -1])[:, None, None],
            ShearSettings(flip_e2=True),
        )


def test_flipped_component_is_detected_on_sphere_with_two_bins(tmp_path):
    table = make_catalogue(20_000, width=30, halo_count=8)
    table["bin"] = np.arange(len(table)) % 2
    result = grid_table(tmp_path, table, {"nside": 64}, bin_count=2, flip_e2=True)
    with pytest.raises(SimulatorError, match="one component"):
        check_conventions(result.survey, result.shear, ShearSettings())


def test_pure_noise_is_accepted_as_unverified(lensed_catalogue):
    shear = ShapeNoise(lensed_catalogue.survey).sample_shear(np.random.default_rng(5))
    result = check_conventions(lensed_catalogue.survey, shear, ShearSettings())
    assert not result["axes"]["verified"] and not result["sign"]["verified"]


def test_gaussian_field_verifies_axes_but_not_sign():
    settings = SurveySettings(pixels=32, pixel_arcmin=10, galaxies_per_arcmin2=60, shape_noise=0.25, smail=SMAIL)
    survey, params = read_survey(settings, "."), {"omega_m": 0.3, "sigma_8": 0.8}
    simulator = LensingSimulator(survey, ModelSettings(model="gaussian", realisations=24), SummarySettings())
    result = [
        score_conventions(survey, shear)
        for _, shear in simulator.iterate_noisy_shear(simulator.maps(params, 0), params, 0)
    ]
    assert min(scores.mirrored for scores in result) > 3
    assert 0.5 < np.std([scores.skewness for scores in result]) < 1.5


@pytest.mark.parametrize("scale", [0.3, 3])
def test_shear_maps_with_inconsistent_rms_are_rejected(tmp_path, scale):
    settings = SurveySettings(pixels=16, pixel_arcmin=2, galaxies_per_arcmin2=1, shape_noise=0.3, smail=SMAIL)
    for name, values in zip("ab", np.random.default_rng(0).normal(0, 0.15 * scale, (2, 16, 16)), strict=True):
        np.save(tmp_path / name, values)
    with pytest.raises(SimulatorError, match="has an rms of"):
        read_observed_survey(settings, CatalogueSettings(shear=["a.npy", "b.npy"]), tmp_path)
