"""Gaussian and lognormal shells, each correlated with the next (as in Tessore et al. 2023, OJAp 6, 11)."""

from collections.abc import Iterator
from functools import lru_cache

import ducc0
import numpy as np

from lensloop.simulators.cosmology.matter_power import THREAD_CONTROLLER
from lensloop.simulators.models.shells.matter import SplitField
from lensloop.simulators.numerics import sphere

_MAX_ITERATIONS = 8
_TOLERANCE = 1e-4


def sample_random_shells(
    rings: sphere.Rings,
    auto: np.ndarray,
    cross: np.ndarray,
    shift: float | None,
    rng: np.random.Generator,
    splits_linear_part: bool = False,
) -> Iterator[tuple[int, np.ndarray | SplitField]]:
    """Yield each shell's index and overdensity δ (pixel,), from the nearest outwards.

    Args:
        rings: The grid of the maps.
        auto: C_ℓ of each shell, (shell, ℓ).
        cross: C_ℓ between each shell and the next, (shell - 1, ℓ).
        shift: The lognormal shift λ in δ = λ (exp(g - σ²/2) - 1), where g is Gaussian; None for a Gaussian δ.
        rng: Source of random numbers.
        splits_linear_part: Whether a lognormal δ is a `SplitField`, whose term λ g continues beyond `rings`. Distant
            matter then contributes its shear, at no cost in transforms.
    """
    if shift is not None:
        auto, cross = np.split(solve_gaussian_spectra(np.vstack([auto, cross]) / shift**2), [len(auto)])
    auto = np.maximum(auto, 0)
    variances = (auto * (2 * np.arange(auto.shape[1]) + 1)).sum(axis=1) / (4 * np.pi)
    # The covariance is tridiagonal, so each shell depends only on its own and the previous shell's white noise.
    diagonal, previous_alm = np.zeros(auto.shape[1]), np.zeros(len(sphere.get_alm_multipoles(rings.lmax)), np.complex64)
    for index, (spectrum, variance) in enumerate(zip(auto, variances, strict=True)):
        subdiagonal = np.divide(cross[index - 1], diagonal, where=diagonal > 0, out=np.zeros_like(diagonal))
        subdiagonal = subdiagonal.clip(-np.sqrt(spectrum), np.sqrt(spectrum))
        diagonal, white_alm = (
            np.sqrt(np.maximum(spectrum - subdiagonal**2, 0)),
            sphere.sample_white_alm(rings.lmax, rng),
        )
        previous_alm *= sphere.expand_to_alm(subdiagonal)
        previous_alm += sphere.expand_to_alm(diagonal) * white_alm
        alm, previous_alm = previous_alm, white_alm
        gaussian = rings.synthesise_scalar(alm)
        if shift is None:
            yield index, gaussian
            continue
        field = gaussian + np.float32(np.log(shift) - variance / 2)
        np.exp(field, out=field)
        field -= np.float32(shift)
        if splits_linear_part:
            field -= np.multiply(gaussian, np.float32(shift), out=gaussian)
            yield index, SplitField(field, np.multiply(alm, np.float32(shift), out=alm))
        else:
            yield index, field


def solve_gaussian_spectra(spectra: np.ndarray) -> np.ndarray:
    """Return the band-limited spectra (pair, ℓ) of Gaussian fields whose exponentials have `spectra` (pair, ℓ).

    The correlations obey ξ = exp(ξg) - 1. The exact inverse has power above the band limit, and Newton iterations
    compensate for truncating it.
    """
    legendre, weights = _get_legendre_quadrature(spectra.shape[1] - 1)
    mode_density = (2 * np.arange(spectra.shape[1]) + 1) / (4 * np.pi)

    def transform_to_angles(values: np.ndarray) -> np.ndarray:
        return (values * mode_density) @ legendre.T

    def transform_to_multipoles(values: np.ndarray) -> np.ndarray:
        return (values * weights) @ legendre

    with THREAD_CONTROLLER.limit(limits=1):
        gaussian = transform_to_multipoles(np.log1p(np.maximum(transform_to_angles(spectra), -0.9)))
        for _ in range(_MAX_ITERATIONS):
            correlation = transform_to_angles(gaussian)
            residual = spectra - transform_to_multipoles(np.expm1(correlation))
            if (np.abs(residual) <= _TOLERANCE * np.abs(spectra)).all():
                break
            gaussian += transform_to_multipoles(transform_to_angles(residual) * np.exp(-correlation))
    return gaussian


@lru_cache(maxsize=1)
def _get_legendre_quadrature(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """Return P_ℓ (angle, ℓ) at Gauss–Legendre nodes, and the weights. 2 lmax + 1 nodes keep ξg³ from aliasing."""
    node_count = 2 * lmax + 1
    return np.polynomial.legendre.legvander(np.cos(ducc0.misc.GL_thetas(node_count)), lmax), ducc0.misc.GL_weights(
        node_count, 1
    )
