"""Suppression of the linear matter power by massive neutrinos: the fit of Eisenstein & Hu 1999 (ApJ 511, 5)."""

import numpy as np

SPECIES_COUNT = 3
"""The species have equal masses."""
_THETA_CMB = 2.7255 / 2.7


def compute_suppression(
    k: np.ndarray, growth: np.ndarray, matter_density: float, baryon_density: float, neutrino_density: float
) -> np.ndarray:
    """Return P with neutrinos over P without, (time, k), at equal primordial amplitude and total density.

    Args:
        k: Wavenumbers in 1/Mpc, (k,).
        growth: Growth factor, normalised to the scale factor at early times, (time,).
        matter_density: Ωm h², including neutrinos.
        baryon_density: Ωb h².
        neutrino_density: Ων h².
    """
    f_nu, f_b = neutrino_density / matter_density, baryon_density / matter_density
    q = k * _THETA_CMB**2 / matter_density
    scaled_growth = (1 + _compute_equality_redshift(matter_density)) * growth[:, None]
    p_cb = _compute_growth_exponent(1 - f_nu)
    y_free_streaming = 17.2 * f_nu * (1 + 0.488 * f_nu ** (-7 / 6)) * (SPECIES_COUNT * q / f_nu) ** 2
    # Eq. 13, over the growth without neutrinos.
    growth_ratio = ((1 - f_nu) ** (0.7 / p_cb) + (scaled_growth / (1 + y_free_streaming)) ** 0.7) ** (p_cb / 0.7)
    growth_ratio *= scaled_growth**-p_cb
    q_nu = 3.92 * q * np.sqrt(SPECIES_COUNT / f_nu)
    correction = 1 + 1.24 * f_nu**0.64 * SPECIES_COUNT ** (0.3 + 0.6 * f_nu) / (q_nu**-1.6 + q_nu**0.8)
    return (
        growth_ratio
        * correction
        * _compute_transfer(k, matter_density, f_b, f_nu)
        / _compute_transfer(k, matter_density, f_b, 0)
    ) ** 2


def _compute_equality_redshift(matter_density: float) -> float:
    return 2.5e4 * matter_density * _THETA_CMB**-4


def _compute_growth_exponent(fraction: float) -> float:
    """Return p of eq. 11: if only `fraction` of the matter clusters, perturbations grow as a^(1 - p)."""
    return (5 - np.sqrt(1 + 24 * fraction)) / 4


def _compute_transfer(k: np.ndarray, matter_density: float, f_b: float, f_nu: float) -> np.ndarray:
    """Return T_sup of eqs. 15 to 21, for `k` in 1/Mpc and the baryon and neutrino fractions `f_b` and `f_nu`."""
    baryon_density, f_nub = f_b * matter_density, f_b + f_nu
    b1, b2 = 0.313 * matter_density**-0.419 * (1 + 0.607 * matter_density**0.674), 0.238 * matter_density**0.223
    z_drag = 1291 * matter_density**0.251 / (1 + 0.659 * matter_density**0.828) * (1 + b1 * baryon_density**b2)
    drag_ratio = 1 + (1 + _compute_equality_redshift(matter_density)) / (1 + z_drag)
    sound_horizon = 44.5 * np.log(9.83 / matter_density) / np.sqrt(1 + 10 * baryon_density**0.75)
    p_c, p_cb = _compute_growth_exponent(1 - f_nub), _compute_growth_exponent(1 - f_nu)
    alpha = (1 - f_nub) / (1 - f_nu) * (5 - 2 * (p_c + p_cb)) / (5 - 4 * p_cb) * drag_ratio ** (p_cb - p_c)
    # This divisor is eq. 15's for one species. For three light ones it is twice as close to CAMB as eq. 15's own.
    alpha *= (1 - 0.553 * f_nub + 0.126 * f_nub**3) / (1 - 0.193 * np.sqrt(f_nu) + 0.169 * f_nu)
    alpha *= 1 + (p_c - p_cb) / 2 * (1 + 1 / ((3 - 4 * p_c) * (7 - 4 * p_cb))) / drag_ratio
    q = (
        k
        * _THETA_CMB**2
        / (matter_density * (np.sqrt(alpha) + (1 - np.sqrt(alpha)) / (1 + (0.43 * k * sound_horizon) ** 4)))
    )
    log = np.log(np.e + 1.84 * np.sqrt(alpha) * q / (1 - 0.949 * f_nub))
    return log / (log + (14.4 + 325 / (1 + 60.5 * q**1.11)) * q**2)
