import numpy as np
import pyccl
import pytest

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
Z = np.linspace(0, 2, 401)
N_OF_Z = np.exp(-0.5 * ((Z - np.array([[0.5], [1.0]])) / 0.12) ** 2)
ELL = np.array([100.0, 1000.0, 3000.0])


@pytest.mark.parametrize(
    "overrides",
    [{"a_ia": 2.0}, {"a_ia": -1.0, "eta_ia": 3.0}, {"dz1": 0.04, "dz2": -0.05}, {"log10_mc": 14.5}, {"w": -0.7}],
)
def test_spectra_with_systematics_match_pyccl_tracers(overrides):
    cosmology = pyccl.Cosmology(
        Omega_c=0.256,
        Omega_b=0.044,
        h=0.7,
        n_s=0.95,
        sigma8=0.8,
        w0=overrides.get("w", -1),
        transfer_function="eisenstein_hu",
    )
    cosmology.compute_nonlin_power()
    power = cosmology.get_nonlin_power()
    if "log10_mc" in overrides:
        power = pyccl.BaryonsSchneider15(overrides["log10_mc"], k_s=1e9).include_baryonic_effects(cosmology, power)
    alignment = Z, overrides.get("a_ia", 0) * ((1 + Z) / 1.62) ** overrides.get("eta_ia", 0)
    tracers = [
        pyccl.WeakLensingTracer(cosmology, dndz=(Z, np.interp(Z - overrides.get(name, 0), Z, n)), ia_bias=alignment)
        for n, name in zip(N_OF_Z, ("dz1", "dz2"), strict=True)
    ]
    options = {"p_of_k_a": power, "limber_integration_method": "spline"}
    expected = [
        pyccl.angular_cl(cosmology, tracers[i], tracers[j], ELL, **options) for i, j in ((0, 0), (1, 0), (1, 1))
    ]
    np.testing.assert_allclose(
        LineOfSight(PARAMS | overrides, Z, N_OF_Z, "halofit").compute_spectra(3000)(ELL), expected, rtol=0.01
    )
    assert not np.allclose(
        LineOfSight(PARAMS, Z, N_OF_Z, "halofit").compute_spectra(3000)(ELL), expected, rtol=0.04, atol=0
    )


@pytest.mark.parametrize("grid", [{"nside": 32}, {"pixels": 40, "pixel_arcmin": 50}])
def test_source_clustering_reduces_skewness_and_vanishes_at_zero_bias(grid):
    survey = read_survey(SurveySettings(galaxies_per_arcmin2=2, shape_noise=0.3, smail={"z0": 0.2}, **grid), ".")
    summaries = SummarySettings(power={"edges": [20, 48]})
    model = ModelSettings(model="gaussian" if "pixels" in grid else "lognormal", source_clustering=True, shells=8)
    simulator = LensingSimulator(survey, model, summaries)
    unbiased, biased = (simulator.maps(PARAMS | {"b_source": b}, 0)["shear"] for b in (0.0, 2.0))
    if "nside" in grid:
        unclustered = LensingSimulator(survey, ModelSettings(shells=8), summaries).maps(PARAMS, 0)["shear"]
        np.testing.assert_allclose(unbiased, unclustered, atol=1e-4 * unclustered.std())
    assert 0.01 < np.std(biased - unbiased) / unbiased.std() < 0.3
    # Towards a massive lens, a larger fraction of the sources are its members, which it does not lens.
    before, after = (np.array([mass_maps(survey, patch)[0] for patch in shear]) for shear in (unbiased, biased))
    assert np.mean((after - before) * before**2) < -1e-3 * before.std() ** 3
