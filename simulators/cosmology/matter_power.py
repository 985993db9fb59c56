"""Comoving distances and matter power spectra, computed with pyccl and CAMB. Lengths are in Mpc/h."""

from collections.abc import Mapping

import numpy as np
import pyccl
from scipy.interpolate import CubicSpline
from scipy.special import spherical_jn
from threadpoolctl import ThreadpoolController

from lensloop.simulators.cosmology import neutrinos
from lensloop.simulators.cosmology.hmcode import compute_camb_power
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.parameters import DEFAULT_PARAMETERS, NEUTRINO_EV
from lensloop.simulators.settings import DEFAULT_SPECTRUM, Spectrum
from lensloop.simulators.survey.redshifts import MAX_REDSHIFT

THREAD_CONTROLLER = ThreadpoolController()
HUBBLE_DISTANCE = pyccl.physical_constants.CLIGHT_HMPC
_SPLINE_PARAMETERS = {"A_SPLINE_NA_PK": 14, "A_SPLINE_NLOG_PK": 3, "A_SPLINE_MINLOG_PK": 1 / (1 + MAX_REDSHIFT)}
"""The scale factors at which halofit solves for its non-linear scale. A third of pyccl's default suffices."""
_TAIL_SLOPE = -2.7
_TAIL_SAMPLE_COUNT = 8
_MIN_NEUTRINO_MASS_EV = 1e-3
"""A sum of neutrino masses below this is treated as 0."""


class MatterPower:
    """A matter power spectrum in (Mpc/h)³, extrapolated as a power law in k.

    Args:
        table: pyccl's spectrum, in Mpc units.
        h: The dimensionless Hubble constant.
    """

    def __init__(self, table: pyccl.Pk2D, h: float) -> None:
        a, log_k, power = table.get_spline_arrays()
        if not (np.isfinite(power) & (power > 0)).all():
            raise FloatingPointError("P(k) has non-finite or non-positive values")
        self._log_k = log_k - np.log(h)
        # Dividing by a² removes most of the growth, so the spline is accurate with few scale factors.
        self._spline = CubicSpline(a, np.log(power * h**3 / a[:, None] ** 2))

    def __call__(self, k: np.ndarray, a: float | np.ndarray) -> np.ndarray:
        """Return P at `k` in h/Mpc, for one scale factor `a` or one for each column of `k`."""
        table, log_k = self._spline(np.atleast_1d(a)), self._log_k
        position = (np.log(k) - log_k[0]) * ((len(log_k) - 1) / (log_k[-1] - log_k[0]))
        lower_index = np.clip(position.astype(int), 0, len(log_k) - 2)
        flat_index = np.arange(len(table)) * len(log_k) + lower_index
        low, high = table.take(flat_index), table.take(flat_index + 1)
        return np.exp(low + (position - lower_index) * (high - low)) * np.square(a)


def make_cosmology(params: Mapping[str, float]) -> pyccl.Cosmology:
    """Return a flat w0waCDM cosmology. pyccl's own spectra of it use the Eisenstein–Hu transfer function.

    Args:
        params: Parameter values by name. `omega_m`, which includes neutrinos, is required, and spectra need `sigma_8`.
    """
    values = DEFAULT_PARAMETERS | dict(params)
    neutrino_mass = values.get("m_nu", 0.0) * (values.get("m_nu", 0.0) >= _MIN_NEUTRINO_MASS_EV)
    # pyccl copies these global settings on construction. Restoring them leaves the user's pyccl calls unaffected.
    saved = {name: pyccl.spline_params[name] for name in _SPLINE_PARAMETERS}
    try:
        for name, value in _SPLINE_PARAMETERS.items():
            pyccl.spline_params[name] = value
        return pyccl.Cosmology(
            Omega_c=values["omega_m"] - values["omega_b"] - neutrino_mass / (NEUTRINO_EV * values["h"] ** 2),
            Omega_b=values["omega_b"],
            h=values["h"],
            n_s=values["n_s"],
            sigma8=values.get("sigma_8", 1.0),
            w0=values.get("w", -1.0),
            wa=values.get("wa", 0.0),
            m_nu=neutrino_mass,
            mass_split="equal",
            transfer_function="eisenstein_hu",
        )
    finally:
        for name, value in saved.items():
            pyccl.spline_params[name] = value


def compute_matter_power(
    cosmology: pyccl.Cosmology,
    spectrum: Spectrum = DEFAULT_SPECTRUM,
    log10_mc: float | None = None,
    log10_t_agn: float | None = None,
) -> tuple[MatterPower, MatterPower]:
    """Return the linear and the non-linear matter power spectrum.

    Args:
        cosmology: The result of `make_cosmology`.
        spectrum: "hmcode" for CAMB with HMcode-2020, or "halofit" for Eisenstein–Hu with Takahashi et al. 2012.
        log10_mc: Mass scale of baryonic feedback (Schneider & Teyssier 2015), as log10 of M☉/h; None for no feedback.
        log10_t_agn: HMcode's AGN heating temperature, as log10 of K; None for no feedback.

    Raises:
        SimulatorError: If the spectrum cannot be computed at this cosmology.
    """
    try:
        if spectrum == "hmcode":
            linear, nonlinear = compute_camb_power(cosmology, log10_t_agn)
        else:
            with THREAD_CONTROLLER.limit(limits=1):
                linear = _compute_linear_power(cosmology)
                nonlinear = linear.apply_halofit(cosmology)
        if log10_mc is not None:
            # k_s = ∞ removes the stellar term, which diverges as k².
            nonlinear = pyccl.BaryonsSchneider15(log10Mc=log10_mc, k_s=np.inf).include_baryonic_effects(
                cosmology, nonlinear
            )
        return MatterPower(linear, cosmology["h"]), MatterPower(nonlinear, cosmology["h"])
    except (pyccl.CCLError, FloatingPointError) as error:
        names = ("Omega_m", "sigma8", "h", "n_s", "Omega_b", "w0", "wa", "sum_nu_masses")
        point = ", ".join(f"{name} = {cosmology[name]:.4g}" for name in names)
        raise SimulatorError(f"{spectrum} failed for {point}: {' '.join(str(error).split())}") from None


def compute_dark_energy_density[Times: (float, np.ndarray)](x: Times, w: float, wa: float) -> Times:
    """Return the dark energy density at `x` = 1 + z over today's, for the equation of state `w` + `wa` (1 - a)."""
    return x ** (3 + 3 * (w + wa)) * np.exp(3 * wa * (1 / x - 1))


def compute_comoving_distance(cosmology: pyccl.Cosmology, z: np.ndarray) -> np.ndarray:
    """Return the comoving distance in Mpc/h to the redshifts `z` in `cosmology`.

    pyccl's function also tabulates its inverse, which would take a quarter of a simulation's time.
    """
    omega_m, omega_r = cosmology["Omega_m"], cosmology["Omega_g"] + cosmology["Omega_nu_rel"]
    x = np.geomspace(1, 2 + MAX_REDSHIFT, 64)
    dark_energy = compute_dark_energy_density(x, cosmology["w0"], cosmology["wa"])
    hubble_rate = np.sqrt(omega_m * x**3 + omega_r * x**4 + (1 - omega_m - omega_r) * dark_energy)
    return HUBBLE_DISTANCE * CubicSpline(x - 1, 1 / hubble_rate).antiderivative()(z)


def _compute_linear_power(cosmology: pyccl.Cosmology) -> pyccl.Pk2D:
    """Return pyccl's linear spectrum, with neutrino suppression and a power-law tail.

    Halofit needs a scale of unit linear variance at every scale factor. A red spectrum has none at early times, and
    pyccl then fails for all times. So beyond pyccl's table, k > 1000/Mpc, the spectrum gets a tail whose variance
    diverges. The tail sets the non-linear scale only when all modes that contribute to lensing are linear.
    """
    cosmology.compute_linear_power()
    a, log_k, power = cosmology.get_linear_power().get_spline_arrays()
    if cosmology["Omega_nu_mass"]:
        k, h = np.exp(log_k), cosmology["h"]
        densities = (cosmology[name] * h**2 for name in ("Omega_m", "Omega_b", "Omega_nu_mass"))
        ratio = neutrinos.compute_suppression(k, cosmology.growth_factor_unnorm(a), *densities)
        # Renormalise, because sigma_8 is defined for the total matter at z = 0.
        variance = power[-1] * k * spherical_jn(1, 8 / h * k) ** 2
        power = power * ratio / np.average(ratio[-1], weights=variance)
    steps = (log_k[-1] - log_k[-2]) * np.arange(1, _TAIL_SAMPLE_COUNT + 1)
    log_power = np.log(np.hstack([power, power[:, -1:] * np.exp(_TAIL_SLOPE * steps)]))
    return pyccl.Pk2D(a_arr=a, lk_arr=np.r_[log_k, log_k[-1] + steps], pk_arr=log_power, extrap_order_hik=1)
