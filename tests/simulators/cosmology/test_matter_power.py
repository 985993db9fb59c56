import numpy as np
import pytest

from lensloop.simulators.cosmology.matter_power import compute_comoving_distance, compute_matter_power, make_cosmology
from lensloop.simulators.errors import SimulatorError

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}


@pytest.mark.parametrize(
    "overrides", [{}, {"omega_m": 0.06, "w": -2, "wa": 1}, {"omega_m": 0.9, "w": -0.4, "m_nu": 0.3}]
)
def test_comoving_distances_match_pyccl(overrides):
    cosmology, z = make_cosmology(PARAMS | overrides), np.geomspace(0.01, 20, 30)
    np.testing.assert_allclose(
        compute_comoving_distance(cosmology, z), 0.7 * cosmology.comoving_radial_distance(1 / (1 + z)), rtol=2e-4
    )


def test_neutrinos_suppress_small_scale_power_at_fixed_sigma_8():
    k = np.geomspace(1e-4, 20, 2000)
    massless, massive, light = (
        compute_matter_power(make_cosmology(PARAMS | {"m_nu": m}), "halofit")[0](k, 1.0) for m in (0, 0.3, 0.002)
    )
    variance = (np.sin(8 * k) - 8 * k * np.cos(8 * k)) ** 2 / k**3
    assert variance @ massive == pytest.approx(variance @ massless, rel=2e-3)
    # CAMB's ratio at the same cosmology and σ8, for three species of 0.1 eV.
    camb = [1.089, 1.038, 1.006, 0.988, 0.978, 0.972, 0.969, 0.966]
    np.testing.assert_allclose(np.interp(np.geomspace(0.0221, 5, 8), k, massive / massless), camb, atol=0.018)
    np.testing.assert_allclose(light, massless, rtol=0.01)


def test_halofit_failure_reports_cosmology_and_cause():
    with pytest.raises(SimulatorError, match=r"halofit failed for Omega_m = 0\.3, sigma8 = 1e-12.*ROOT"):
        compute_matter_power(make_cosmology({"omega_m": 0.3, "sigma_8": 1e-12}), "halofit")
