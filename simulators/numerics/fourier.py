"""Flat-sky Fourier geometry. The last two axes are y and x, and real maps keep the half plane ℓx ≥ 0."""

import ducc0
import numpy as np


def compute_rfft2(maps: np.ndarray) -> np.ndarray:
    """Return `numpy.fft.rfft2` of real `maps` (..., y, x), in the precision of the input."""
    return ducc0.fft.r2c(maps, axes=(maps.ndim - 2, maps.ndim - 1))


def compute_irfft2(modes: np.ndarray, column_count: int) -> np.ndarray:
    """Return `numpy.fft.irfft2` in the precision of the input.

    Args:
        modes: Half-plane Fourier modes, (..., ℓy, ℓx).
        column_count: Length of the x axis of the result.
    """
    return ducc0.fft.c2r(modes, axes=(modes.ndim - 2, modes.ndim - 1), lastsize=column_count, forward=False, inorm=2)


def get_multipoles(shape: tuple[int, ...], pixel: float) -> tuple[np.ndarray, np.ndarray]:
    """Return ℓy as a column and ℓx as a row.

    Args:
        shape: Shape of the real map, (y, x).
        pixel: Pixel side in radians.
    """
    return 2 * np.pi * np.fft.fftfreq(shape[0], pixel)[:, None], 2 * np.pi * np.fft.rfftfreq(shape[1], pixel)


def get_multiplicity(shape: tuple[int, ...]) -> np.ndarray:
    """Return the number of full-plane modes per half-plane column, (ℓx,), for a map of `shape` (y, x)."""
    column = np.arange(shape[1] // 2 + 1)
    return np.where((column == 0) | (2 * column == shape[1]), 1, 2)


def compute_spin_phase(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return cos 2φ and sin 2φ, each (ℓy, ℓx), with γ1 = κ cos 2φ and γ2 = κ sin 2φ (Kaiser & Squires 1993).

    Both are 0 for the constant mode. sin 2φ is 0 on the Nyquist lines, where its sign is undefined.

    Args:
        shape: Shape of the real map, (y, x).
    """
    angle = 2 * np.arctan2(*get_multipoles(shape, 1.0))
    cos, sin = np.cos(angle).astype(np.float32), np.sin(angle).astype(np.float32)
    cos[0, 0] = 0
    if shape[0] % 2 == 0:
        sin[shape[0] // 2] = 0
    if shape[1] % 2 == 0:
        sin[:, -1] = 0
    return cos, sin


def compute_pixel_window(ell_y: np.ndarray, ell_x: np.ndarray, pixel: float) -> np.ndarray:
    """Return W², the fraction of a mode's power that remains after averaging over a square pixel.

    Args:
        ell_y: Multipoles along y.
        ell_x: Multipoles along x; broadcast against `ell_y`.
        pixel: Pixel side in radians.
    """
    return (np.sinc(ell_y * pixel / (2 * np.pi)) * np.sinc(ell_x * pixel / (2 * np.pi))) ** 2
