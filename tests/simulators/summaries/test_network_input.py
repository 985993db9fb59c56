import dataclasses

import healpy
import numpy as np
import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import KaiserSquires, compute_signal_to_noise
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY
from lensloop.simulators.summaries.pipeline import SummaryPipeline
from lensloop.simulators.survey import read_survey

SURVEY_KEYS = {"galaxies_per_arcmin2": 2, "shape_noise": 0.3, "smail": {"z0": 0.6}}
UNIFORM_SURVEY = read_survey(SurveySettings(pixels=48, pixel_arcmin=5, **SURVEY_KEYS), ".")
Y, X = np.mgrid[:48, :48]
CNN_SETTINGS = SummarySettings(use="cnn", cnn={"pixels": 20})


def make_simulator(counts):
    return LensingSimulator(
        dataclasses.replace(UNIFORM_SURVEY, counts=counts[None] * 1.0),
        ModelSettings(patches=4, realisations=128),
        CNN_SETTINGS,
    )


def test_training_noise_variance_matches_simulated_noise():
    simulator = make_simulator((X > 5) * (Y < 40) * (10 + 3 * X))
    maps = simulator.make_network_maps({"shear": np.zeros((4, 1, 2, 48, 48))}, {}, 0)
    rows, training_noise = (
        maps[NOISY_INPUTS_KEY].astype(float),
        simulator.summaries.network_summary.sample_noise(256, np.random.default_rng(0)),
    )
    assert not maps[NOISELESS_INPUTS_KEY].any()
    assert rows.std() == pytest.approx(1, rel=0.15)
    np.testing.assert_allclose(training_noise.var((0, 1, 2)), rows.var((0, 1, 2)), rtol=0.25)
    assert rows.var((0, 1, 2))[-3] > 2 * rows.var((0, 1, 2))[2]


def test_network_input_uses_same_noise_as_features():
    simulator, params = make_simulator(30 + 0 * X), {"m1": 0.5}
    maps = {"shear": np.random.default_rng(0).normal(0, 0.5, (4, 1, 2, 48, 48)).astype("f")}
    inputs = simulator.make_network_maps(maps, params, 3)
    row, shear = next((row, shear) for row, shear in simulator.iterate_noisy_shear(maps, params, 3) if row == 5)
    np.testing.assert_array_equal(inputs[NOISY_INPUTS_KEY][row], simulator.summaries.make_network_input(shear))
    assert (inputs[NOISY_INPUTS_KEY][row] - inputs[NOISELESS_INPUTS_KEY][1].astype(float)).std() == pytest.approx(
        1, rel=0.2
    )


@pytest.mark.parametrize(
    ("counts", "expected_count"),
    [(30 + 0 * X, 8), (30 * (X > 8), 4), (30 + X, 2), (30 + X + Y, 2), (30 + X + 2 * Y, 1)],
)
def test_symmetries_preserve_mask_and_noise(counts, expected_count):
    summaries = make_simulator(counts).summaries
    assert len(summaries.network_summary.symmetries) == expected_count
    shear = np.random.default_rng(0).normal(0, 0.05, (1, 2, 48, 48))
    for y_stride, x_stride, transposed in summaries.network_summary.symmetries:
        # A reflection changes the sign of γ2, and a transposition that of γ1.
        image = (shear.mT if transposed else shear) * np.array([(-1) ** transposed, y_stride * x_stride])[:, None, None]
        first_column = 9 * (counts[0, 0] == 0)
        image[..., first_column:] = image[..., first_column:][..., ::y_stride, ::x_stride]
        inputs = summaries.make_network_input(shear)
        np.testing.assert_allclose(
            summaries.make_network_input(image),
            (inputs.mT if transposed else inputs)[:, ::y_stride, ::x_stride],
            atol=0.01,
        )


def make_sphere_simulator(**table):
    survey = read_survey(SurveySettings(nside=64, area_deg2=9000, **SURVEY_KEYS), ".")
    survey = dataclasses.replace(survey, counts=survey.counts * np.linspace(-9, 3, survey.shape[0]).clip(0.1))
    return LensingSimulator(survey, ModelSettings(realisations=16), SummarySettings(use="cnn", cnn=table))


@pytest.mark.parametrize(("ell_max", "downsampling"), [(96, 1), (40, 2)])
def test_sphere_tiles_are_nested_superpixels_of_e_map(ell_max, downsampling):
    simulator = make_sphere_simulator(ell_max=ell_max, pixels=45)
    survey, view = simulator.survey, simulator.summaries.network_summary
    shear = np.random.default_rng(0).normal(size=(1, 2, *survey.shape)) * survey.noise[:, None]
    modes, snr = KaiserSquires(survey, "inverse_variance")(shear), compute_signal_to_noise(survey)[0]
    alm = modes.e[0] * np.sqrt(snr) / (1 + snr) * (healpy.Alm.getlm(128)[0] <= ell_max)
    e_map = healpy.ud_grade(healpy.alm2map(alm.astype(complex), 64), 64 // downsampling)
    coverage = healpy.ud_grade(survey.footprint[0] * 1.0, 2 // downsampling, order_out="NEST")
    tiles = np.flatnonzero(coverage >= 0.1 * coverage.max())
    assert view.shape == (32 * len(tiles), 32) and view.example_tile_count == 2 < len(tiles) < len(coverage)
    corner_x, corner_y, faces = np.array(healpy.pix2xyf(2 // downsampling, tiles, nest=True))[..., None, None]
    y, x = np.indices((32, 32))
    pixels = healpy.xyf2pix(64 // downsampling, 32 * corner_x + x, 32 * corner_y + y, faces).reshape(view.shape)
    is_covered = healpy.ud_grade(survey.footprint[0] * 1.0, 64 // downsampling)[pixels] > 0
    actual = simulator.summaries.make_network_input(shear)[0][is_covered].astype(float)
    assert np.corrcoef(actual, e_map[pixels][is_covered])[0, 1] > 0.9999
    assert actual.std() == pytest.approx(1, rel=0.2)


def test_sphere_training_noise_variance_matches_simulated_noise():
    simulator = make_sphere_simulator()
    shear = np.zeros((1, 1, 2, *simulator.survey.shape))
    rows = simulator.make_network_maps({"shear": shear}, {}, 0)[NOISY_INPUTS_KEY]
    noise = simulator.summaries.network_summary.sample_noise(16, np.random.default_rng(0))
    expected, actual = (maps.reshape(16, -1, 32 * 32).var((0, 2), dtype=float) for maps in (rows, noise))
    np.testing.assert_allclose(actual, expected, rtol=0.3)
    assert expected.max() > 2 * expected.min()


def test_nside_that_is_no_power_of_two_is_rejected():
    with pytest.raises(SimulatorError, match="nside = 48; expected a power of two"):
        SummaryPipeline(read_survey(SurveySettings(nside=48, **SURVEY_KEYS), "."), CNN_SETTINGS)
