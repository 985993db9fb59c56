"""Matter power spectra from CAMB, with HMcode-2020 (Mead et al. 2021, MNRAS 502, 1401) for the non-linear part."""

import contextlib
from collections.abc import Iterator

import camb
import numpy as np
import pyccl
from scipy.interpolate import CubicSpline
from threadpoolctl import ThreadpoolController

from lensloop.simulators.survey.redshifts import MAX_REDSHIFT

_THREAD_CONTROLLER = ThreadpoolController()
"""Created after CAMB's OpenMP runtime is loaded, so that it controls that too."""
_SCALE_FACTORS = np.r_[1 / (1 + MAX_REDSHIFT), np.linspace(0.1, 1, 16)]
_MAX_WAVENUMBER = 50.0
"""In 1/Mpc. Beyond it the spectra are power laws, which changes C_ℓ by under 0.1% up to ℓ = 10,000."""
_SAMPLES_PER_DECADE = 100


def compute_camb_power(cosmology: pyccl.Cosmology, log10_t_agn: float | None) -> tuple[pyccl.Pk2D, pyccl.Pk2D]:
    """Return the linear and the non-linear power spectrum of all matter, on a grid that is uniform in ln k.

    Args:
        cosmology: The result of `make_cosmology`. Its σ8 is that of all matter today.
        log10_t_agn: HMcode's AGN heating temperature, as log10 of K; None for no baryonic feedback.

    Raises:
        FloatingPointError: If CAMB fails, or returns a value that is not positive and finite.
    """
    h = cosmology["h"]
    try:
        with _THREAD_CONTROLLER.limit(limits=1), _use_default_accuracy():
            results = camb.get_transfer_functions(_make_parameters(cosmology))
            results.calc_power_spectra()
            # HMcode is not linear in the amplitude, so it must run after the normalisation.
            results.Params.InitPower.As *= (cosmology["sigma8"] / results.get_sigma8_0()) ** 2
            results.Params.NonLinear = camb.model.NonLinear_pk
            if log10_t_agn is None:
                results.Params.NonLinearModel.set_params("mead2020")
            else:
                results.Params.NonLinearModel.set_params("mead2020_feedback", HMCode_logT_AGN=log10_t_agn)
            results.calc_power_spectra()
            linear, nonlinear = (results.get_linear_matter_power_spectrum(nonlinear=flag) for flag in (False, True))
    except (camb.CAMBError, camb.CAMBValueError) as error:
        raise FloatingPointError(str(error)) from None
    return _resample_power(h, *linear), _resample_power(h, *nonlinear)


def _make_parameters(cosmology: pyccl.Cosmology) -> camb.CAMBparams:
    h, neutrino_mass = cosmology["h"], float(cosmology["sum_nu_masses"])
    parameters = camb.CAMBparams(
        WantCls=False, DoLensing=False, Want_CMB=False, Want_CMB_lensing=False, WantDerivedParameters=False
    )
    parameters.set_cosmology(
        H0=100 * h,
        ombh2=cosmology["Omega_b"] * h**2,
        omch2=cosmology["Omega_c"] * h**2,
        mnu=neutrino_mass,
        num_massive_neutrinos=3 if neutrino_mass else 0,
    )
    # Unlike the fluid model, PPF lets w(a) cross -1.
    parameters.set_dark_energy(cosmology["w0"], wa=cosmology["wa"], dark_energy_model="ppf")
    parameters.InitPower.set_params(ns=cosmology["n_s"])
    parameters.Reion.Reionization = False
    parameters.set_matter_power(redshifts=list(1 / _SCALE_FACTORS - 1), kmax=_MAX_WAVENUMBER, silent=True)
    return parameters


@contextlib.contextmanager
def _use_default_accuracy() -> Iterator[None]:
    """pyccl changes this global setting, and a result must not depend on what the process has run before."""
    saved, camb.config.AccuracyTarget = camb.config.AccuracyTarget, 1
    try:
        yield
    finally:
        camb.config.AccuracyTarget = saved


def _resample_power(h: float, k: np.ndarray, z: np.ndarray, power: np.ndarray) -> pyccl.Pk2D:
    """Convert CAMB's `power` (z, k), in h units and in order of increasing `z`, to Mpc units."""
    if not (np.isfinite(power) & (power > 0)).all():
        raise FloatingPointError("P(k) has non-finite or non-positive values")
    log_k = np.log(k * h)
    grid = np.linspace(log_k[0], log_k[-1], round(np.ptp(log_k) / np.log(10) * _SAMPLES_PER_DECADE))
    log_power = CubicSpline(log_k, np.log(power[::-1] / h**3), axis=1)(grid)
    return pyccl.Pk2D(a_arr=1 / (1 + z[::-1]), lk_arr=grid, pk_arr=log_power)
