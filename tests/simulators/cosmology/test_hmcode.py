"""The default spectrum, against pyccl's own route through CAMB."""

import camb
import numpy as np
import pyccl
import pytest

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.cosmology.matter_power import compute_matter_power, make_cosmology
from lensloop.simulators.models.nbody.cola import Expansion

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
Z = np.linspace(0, 2, 201)
N_OF_Z = np.exp(-0.5 * ((Z[None] - 0.8) / 0.2) ** 2)
ELL = np.array([100.0, 1000.0, 3000.0])


@pytest.mark.parametrize("overrides", [{}, {"m_nu": 0.3, "w": -0.8, "wa": -0.9, "log10_t_agn": 8.0}])
def test_spectra_match_pyccl_through_camb(overrides, monkeypatch):
    monkeypatch.setattr(np, "int", int, raising=False)  # pyccl 3.3 uses this removed alias for massive neutrinos.
    options = {"halofit_version": "mead2020", "dark_energy_model": "ppf"}
    if overrides:
        options |= {"halofit_version": "mead2020_feedback", "HMCode_logT_AGN": overrides["log10_t_agn"]}
    cosmology = pyccl.Cosmology(
        Omega_c=0.256 - overrides.get("m_nu", 0) / 93.14 / 0.49,
        Omega_b=0.044,
        h=0.7,
        n_s=0.95,
        sigma8=0.8,
        w0=overrides.get("w", -1),
        wa=overrides.get("wa", 0),
        m_nu=overrides.get("m_nu", 0),
        mass_split="equal",
        matter_power_spectrum="camb",
        extra_parameters={"camb": options},
    )
    tracer = pyccl.WeakLensingTracer(cosmology, dndz=(Z, N_OF_Z[0]))
    expected = pyccl.angular_cl(cosmology, tracer, tracer, ELL, limber_integration_method="spline")

    def compute_spectrum(params, *spectrum):
        return LineOfSight(params, Z, N_OF_Z, *spectrum).compute_spectra(3000)(ELL)[0]

    np.testing.assert_allclose(compute_spectrum(PARAMS | overrides), expected, rtol=0.005)
    assert compute_spectrum(PARAMS, "halofit")[1] > 1.02 * expected[1]


def test_spectrum_is_independent_of_camb_global_accuracy(monkeypatch):
    def compute_power(accuracy_target):
        monkeypatch.setattr(camb.config, "AccuracyTarget", accuracy_target)
        power = compute_matter_power(make_cosmology(PARAMS))[1](np.geomspace(0.01, 10, 20), 0.7)
        assert camb.config.AccuracyTarget == accuracy_target
        return power

    np.testing.assert_array_equal(compute_power(0), compute_power(1))


def test_nbody_growth_follows_wa():
    expected = make_cosmology(PARAMS | {"w": -0.8, "wa": -0.9}).growth_factor(0.5)
    assert Expansion(0.3, -0.8, -0.9).compute_growth(0.5)[0] == pytest.approx(expected, rel=1e-3)
    assert Expansion(0.3, -0.8).compute_growth(0.5)[0] != pytest.approx(expected, rel=1e-2)
