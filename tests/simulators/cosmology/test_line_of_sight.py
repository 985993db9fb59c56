import itertools

import numpy as np
import pyccl
import pytest

from lensloop.simulators.cosmology.line_of_sight import LineOfSight, compute_empty_beam_convergence
from lensloop.simulators.cosmology.matter_power import make_cosmology
from lensloop.simulators.parameters import COSMOLOGY_RANGES, MAX_BARYON_FRACTION, check_parameters
from lensloop.simulators.settings import ModelSettings

SOURCE_PLANE = np.array([0.999, 1.0, 1.001]), np.array([[0, 1000.0, 0]])


def test_spectra_match_direct_limber_integral():
    z = np.array([0, 0.5, 0.99, 1.0, 1.01, 2.0])
    n = np.array([[0, 0, 0, 1, 0, 0], [1, 2, 1, 1, 1, 0]]) / np.array([[0.01], [2.0]])
    n /= np.trapezoid(n, z)[:, None]
    params = {"omega_m": 0.35, "sigma_8": 0.7, "h": 0.65, "n_s": 1.0, "omega_b": 0.05}
    ell = np.array([70.0, 700.0, 7000.0])
    actual = LineOfSight(params, z, n, "halofit").compute_spectra(1e4)(ell)

    cosmology = pyccl.Cosmology(
        Omega_c=0.3, Omega_b=0.05, h=0.65, n_s=1.0, sigma8=0.7, transfer_function="eisenstein_hu"
    )
    grid = np.linspace(0.002, 2, 1000)
    chi = cosmology.comoving_radial_distance(1 / (1 + grid))
    efficiency = np.maximum(1 - chi[:, None] / chi, 0) @ np.array([np.interp(grid, z, row) for row in n]).T * 0.002
    kernel = 1.5 * 0.35 * (0.65 / 2997.92) ** 2 * (1 + grid) * efficiency.T
    power = np.array([cosmology.nonlin_power((ell + 0.5) / r, 1 / (1 + at)) for r, at in zip(chi, grid, strict=True)])
    expected = np.array([np.trapezoid(kernel[i] * kernel[j] * power.T, chi) for i, j in ((0, 0), (1, 0), (1, 1))])
    np.testing.assert_allclose(actual, expected, rtol=0.01)
    default_tilt = LineOfSight(params | {"n_s": 0.95}, z, n, "halofit").compute_spectra(1e4)(ell)
    assert not np.allclose(default_tilt, expected, rtol=0.01, atol=0)


def test_make_cosmology_restores_pyccl_spline_parameters():
    before = pyccl.spline_params.A_SPLINE_NA_PK
    cosmology = make_cosmology({"omega_m": 0.3, "sigma_8": 0.8})
    assert len(cosmology.get_pk_spline_a()) < before == pyccl.spline_params.A_SPLINE_NA_PK


def test_empty_beam_matches_einstein_de_sitter_solution():
    # With Ωm = 1, χ = 2 (1 - u) and 1 + z = 1 / u², so the integral has a closed form.
    u = 2**-0.5
    exact = 6 * ((1 + u) * np.log(1 / u) / (1 - u) - 2)
    actual = compute_empty_beam_convergence(make_cosmology({"omega_m": 1.0, "sigma_8": 0.8}), np.array([1.0]))
    assert actual == pytest.approx(exact, rel=2e-3)


def test_lognormal_shift_matches_published_fit_and_scales_with_omega_m():
    def compute_shift(omega_m, sigma_8):
        return LineOfSight({"omega_m": omega_m, "sigma_8": sigma_8}, *SOURCE_PLANE).compute_lognormal_shifts()[0]

    assert compute_shift(0.25, 0.9) == pytest.approx(0.008 + 0.029 - 0.0079 + 0.00065, rel=2e-3)
    assert compute_shift(0.25, 0.5) == compute_shift(0.25, 0.9)
    assert 1.4 < compute_shift(0.5, 0.9) / compute_shift(0.25, 0.9) < 2


def test_halofit_converges_at_parameter_range_corners():
    for corner in itertools.product(*COSMOLOGY_RANGES.values()):
        params = dict(zip(COSMOLOGY_RANGES, corner, strict=True))
        params["omega_b"] = min(params["omega_b"], MAX_BARYON_FRACTION * params["omega_m"])
        check_parameters(ModelSettings(), {name: (value, value) for name, value in params.items()})
        spectrum = LineOfSight(params, *SOURCE_PLANE, "halofit").compute_spectra(1e6)(np.geomspace(10, 1e6, 9))
        assert ((spectrum > 1e-25) & (spectrum < 1e-3)).all(), params
        assert (np.diff(spectrum[0, 2:]) < 0).all(), params
