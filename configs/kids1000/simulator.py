"""KiDS-1000 band powers: Limber spectra of halofit, plus Gaussian noise with the published covariance.

It is an example, and simpler than the survey's model: the transfer function is that of Eisenstein & Hu, neutrinos are
massless, feedback follows Schneider & Teyssier 2015, and each band is a top hat in ln ℓ.
"""

from pathlib import Path

import numpy as np
import pyccl
from astropy.io import fits
from scipy.interpolate import CubicSpline

BIN_COUNT, BAND_COUNT, NODE_COUNT = 5, 8, 2
ALIGNMENT_NORMALISATION = 0.0134
"""C1 ρ_crit of the non-linear alignment model (Bridle & King 2007)."""

with fits.open(Path(__file__).with_name("bandpowers.fits")) as hdus:
    ROWS, SOURCES, start = hdus["PeeE"].data.copy(), hdus["NZ_SOURCE"].data.copy(), hdus["COVMAT"].header["STRT_1"]
    NOISE_FACTOR = np.linalg.cholesky(hdus["COVMAT"].data[start:, start:].astype(float))

REDSHIFTS = np.linspace(0.0125, 3.0125, 121)
DISTRIBUTIONS = [CubicSpline(SOURCES["Z_MID"], SOURCES[f"BIN{index + 1}"]) for index in range(BIN_COUNT)]
# Two-point Gauss–Legendre nodes in each of the logarithmic bands from ℓ = 100 to 1500.
MULTIPOLES = 100 * 15 ** ((np.arange(BAND_COUNT)[:, None] + 0.5 + np.array([-1, 1]) / 12**0.5).ravel() / BAND_COUNT)
# The cost is proportional to the number of scale factors in pyccl's tables.
pyccl.spline_params.A_SPLINE_NA, pyccl.spline_params.A_SPLINE_NLOG = 30, 20
pyccl.spline_params.A_SPLINE_NA_PK, pyccl.spline_params.A_SPLINE_NLOG_PK = 6, 2
pyccl.spline_params.A_SPLINE_MINLOG_PK, pyccl.spline_params.A_SPLINE_MIN_PK = 0.24, 0.3


def compute_band_powers(params: dict[str, float]) -> np.ndarray:
    """Return the mean of ℓ² C_ℓ in each band for the parameter values `params`, in the file's order: (120,)."""
    h, omega_m, a = params["h"], params["omega_m"], 1 / (1 + REDSHIFTS)
    cosmology = pyccl.Cosmology(
        Omega_c=params["omch2"] / h**2,
        Omega_b=params["ombh2"] / h**2,
        h=h,
        n_s=params["n_s"],
        sigma8=params["sigma_8"],
        transfer_function="eisenstein_hu",
    )
    feedback = pyccl.BaryonsSchneider15(log10Mc=params["log10_mc"])
    matter_power = feedback.include_baryonic_effects(cosmology, cosmology.get_linear_power().apply_halofit(cosmology))
    hubble_distance, step = pyccl.physical_constants.CLIGHT_HMPC / h, REDSHIFTS[1] - REDSHIFTS[0]
    thickness = hubble_distance * step / np.sqrt(omega_m / a**3 + 1 - omega_m)
    distance = np.cumsum(thickness) - thickness / 2
    # The fraction of each bin's galaxies in each shell, (bin, shell).
    fractions = np.array([n(REDSHIFTS - params[f"dz{i + 1}"]) for i, n in enumerate(DISTRIBUTIONS)]).clip(0)
    fractions /= fractions.sum(1, keepdims=True)
    efficiency = fractions @ np.clip(1 - distance / distance[:, None], 0, None)
    kernels = 1.5 * omega_m / hubble_distance**2 * distance / a * efficiency
    kernels -= params["a_ia"] * ALIGNMENT_NORMALISATION * omega_m / cosmology.growth_factor(a) * fractions / thickness
    power = np.array([matter_power((MULTIPOLES + 0.5) / chi, scale) for chi, scale in zip(distance, a, strict=True)])
    spectra = np.einsum("is,js,sl->ijl", kernels, kernels * thickness / distance**2, power * MULTIPOLES**2)
    bands = spectra.reshape(BIN_COUNT, BIN_COUNT, BAND_COUNT, NODE_COUNT).mean(-1)
    return bands[ROWS["BIN1"] - 1, ROWS["BIN2"] - 1, ROWS["ANGBIN"] - 1]


def simulate(params: dict[str, float], seed: int) -> np.ndarray:
    """Return one noisy data vector. The noise depends on `seed` alone, so it cancels between matched points."""
    return compute_band_powers(params) + NOISE_FACTOR @ np.random.default_rng(seed).standard_normal(len(ROWS))
