import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pyccl
import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8, "s_8": 0.8}
POWER_AND_PEAKS = SummarySettings(use=["power", "peaks"])


def make_survey(pixels=(40, 50), shape_noise=0.3):
    smail = [{"z0": 0.25}, {"z0": 0.6}]
    values = {"pixels": pixels, "pixel_arcmin": 4.5, "galaxies_per_arcmin2": 2, "shape_noise": shape_noise}
    return read_survey(SurveySettings(smail=smail, **values), ".")


def make_masked_survey(**overrides):
    survey = make_survey(**overrides)
    return dataclasses.replace(survey, counts=survey.counts * (np.arange(50) // 10))


@pytest.mark.parametrize("model", ["gaussian", "lognormal"])
def test_kappa_power_matches_pyccl_times_pixel_window(model):
    survey = make_survey((128, 160))
    field, rng = (
        LensingSimulator(survey, ModelSettings(model=model, spectrum="halofit"), POWER_AND_PEAKS).model.make_field(
            PARAMS
        ),
        np.random.default_rng(0),
    )
    modes = np.fft.rfft2([kappa for _ in range(60) for kappa in field.sample_box(rng)[0]])
    ly, lx = np.meshgrid(np.fft.fftfreq(128), np.fft.rfftfreq(160), indexing="ij")
    ell, window = 2 * np.pi * np.hypot(ly, lx) / survey.pixel, (np.sinc(ly) * np.sinc(lx)) ** 2
    bands = [np.digitize(ell, [150, 400, 900, 1500]) == band for band in (1, 2, 3)]
    cosmology = pyccl.Cosmology(
        Omega_c=0.256, Omega_b=0.044, h=0.7, n_s=0.95, sigma8=0.8, transfer_function="eisenstein_hu"
    )
    tracers = [pyccl.WeakLensingTracer(cosmology, dndz=(survey.z, n)) for n in survey.n_of_z]
    nodes = np.geomspace(140, 1600, 40)
    for i, j in ((0, 0), (0, 1), (1, 1)):
        power = (modes[:, i] * modes[:, j].conj()).real.mean(axis=0) * survey.pixel**2 / (128 * 160)
        ratio = power / np.interp(ell, nodes, pyccl.angular_cl(cosmology, tracers[i], tracers[j], nodes))
        np.testing.assert_allclose([(ratio / window)[band].mean() for band in bands], 1, atol=0.03)
        assert ratio[bands[-1]].mean() < 0.9, "without the window"


@pytest.mark.parametrize("model", ["gaussian", "lognormal"])
def test_simulation_is_deterministic_in_parameters_and_seed(model):
    simulator = LensingSimulator(
        make_masked_survey(), ModelSettings(model=model, realisations=7, patches=5), POWER_AND_PEAKS
    )
    maps = simulator.maps(PARAMS, 3)
    assert {name: values.shape for name, values in maps.items()} == {"kappa": (2, 40, 50), "shear": (5, 2, 2, 40, 50)}
    rows = simulator.summarise(maps, PARAMS, 3)
    assert rows.shape == (7, len(set(simulator.feature_names)))
    other = simulator(PARAMS, 4)
    assert len(np.unique([*rows[:, 0], *other[:, 0]])) == 14
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(simulator))(PARAMS, 3), rows)


def test_rows_cycle_through_patches_and_match_observe():
    survey = make_masked_survey(shape_noise=1e-12)
    simulator = LensingSimulator(survey, ModelSettings(realisations=5, patches=3), POWER_AND_PEAKS)
    maps = simulator.maps(PARAMS, 1)
    observed = [simulator.observe(np.where(survey.footprint[:, None], shear, np.nan)) for shear in maps["shear"]]
    np.testing.assert_allclose(simulator.summarise(maps, PARAMS, 1), np.array(observed)[[0, 1, 2, 0, 1]], rtol=1e-5)
    assert not np.allclose(observed[0], observed[1], rtol=0.1, atol=0)

    biased = simulator.summarise(maps, PARAMS | {"m2": 0.1}, 1)[0]
    for prefix, factor in (("power/0-0", 1), ("power/0-1", 1.1), ("power/1-1", 1.21)):
        is_selected = np.char.startswith(simulator.feature_names, prefix)
        np.testing.assert_allclose(biased[is_selected], factor * observed[0][is_selected], rtol=1e-5)


def test_shape_noise_has_expected_power_and_no_cross_power():
    survey = make_masked_survey(shape_noise=[0.2, 0.3])
    simulator = LensingSimulator(survey, ModelSettings(realisations=200), SummarySettings(power={"edges": [300, 2000]}))
    power = simulator.summarise({"shear": np.zeros((1, 2, 2, 40, 50))}, PARAMS, 0).mean(axis=0)
    level = survey.pixel**2 * survey.counts[0].sum() / (survey.counts[0] ** 2).sum()
    np.testing.assert_allclose(power / level, [0.04, 0, 0.09], atol=0.0015)


def test_invalid_arguments_raise_simulator_error():
    simulator = LensingSimulator(make_masked_survey(), ModelSettings(), POWER_AND_PEAKS)
    with pytest.raises(SimulatorError, match="m3 is unknown"):
        simulator(PARAMS | {"m3": 0.0}, 0)
    with pytest.raises(SimulatorError, match="sigma_8 is nan"):
        simulator(PARAMS | {"sigma_8": np.nan}, 0)
    with pytest.raises(SimulatorError, match=r"\(2, 2, 40, 50\)"):
        simulator.observe(np.zeros((2, 40, 50)))
    with pytest.raises(SimulatorError, match="NaN at row 0, column 10"):
        simulator.observe(np.full((2, 2, 40, 50), np.nan))


def test_config_validation_imports_no_slow_library():
    code = """
import sys, lensloop.simulators.settings
assert "numpy" not in sys.modules
import lensloop.simulators.lensing
from lensloop.simulators.registry import MODELS, SUMMARIES
for entry in [*MODELS.values(), *SUMMARIES.values()]:
    entry.load_factory()
print(*{"pyccl", "scipy", "astropy", "jax", "numba"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
