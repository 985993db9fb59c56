"""Test the declared sign convention of observed shear.

Lensing produces E modes and no B modes, so the correct convention maximises the signal-weighted E - B. Flipping both
components leaves all power unchanged, but negates the skewness of the convergence.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import (
    KaiserSquires,
    compute_fiducial_spectrum,
    compute_signal_to_noise,
    get_mode_table,
)
from lensloop.simulators.settings import ShearSettings
from lensloop.simulators.survey import Survey
from lensloop.simulators.survey.noise import ShapeNoise

SIGNIFICANCE_THRESHOLD_SIGMA = 3.0
REALISATION_COUNT_RANGE = (16, 256)
"""The number of noise realisations doubles within this range while a score is consistent with the threshold."""
MAX_NOISE_PIXELS = 2**27


@dataclass(frozen=True)
class ConventionScores:
    """Scores in σ of the noise realisations. A positive score favours the declared convention."""

    mirrored: float
    """E - B, against that of (e1, -e2) or (-e1, e2)."""
    swapped: float
    """Against that of (e2, e1)."""
    rotated: float
    """Against that of (e2, -e1), which exchanges E and B."""
    skewness: float
    mirrored_skewness: float
    """That of (e1, -e2)."""
    is_exchanged: bool
    """Whether E - B is largest with the components exchanged."""


class _ConventionStatistics:
    """Statistics of one map: the average of the redshift bins that maximises the signal-to-noise ratio."""

    def __init__(self, survey: Survey) -> None:
        amplitudes = np.sqrt(compute_fiducial_spectrum(survey, np.ones(1))[:, 0])
        inverse_variances = (survey.counts.T * (amplitudes / survey.shape_noise**2)).T
        counts = (
            np.tensordot(amplitudes / amplitudes.mean() ** 2, inverse_variances, 1)[None] * survey.shape_noise[0] ** 2
        )
        self._bin_weights = (
            inverse_variances / np.maximum(np.tensordot(amplitudes / amplitudes.mean(), inverse_variances, 1), 1e-300)
        ).astype(np.float32)
        combined = replace(
            survey,
            counts=counts,
            shape_noise=survey.shape_noise[:1],
            n_of_z=survey.n_of_z.mean(axis=0, keepdims=True),
            rotation=None,
        )
        self._transform, self._footprint = KaiserSquires(combined, "inverse_variance"), combined.footprint
        mode_counts = get_mode_table(combined)[1]
        self._ratio = ratio = compute_signal_to_noise(combined)[0]
        # The log likelihood ratio of a signal in E against one in B.
        self._weights = (mode_counts * ratio / (1 + ratio)).astype(np.float32)
        # Skewness comes from haloes, so it gains from smaller scales than a Wiener filter keeps.
        self._filter = np.sqrt(ratio) / (1 + ratio) * (mode_counts > 0)

    def __call__(self, shear: np.ndarray, signal: float = 0.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return E - B, E + B and the skewness of `shear`, each (2,): as declared, and with e2 flipped.

        For the skewness, the modes are scaled up to include a Gaussian signal of amplitude `signal`.
        """
        combined, rows = np.einsum("b...,bc...->c...", self._bin_weights, shear)[None], []
        for _ in range(2):
            modes = self._transform(combined)
            e, b = (np.sum(self._weights * (part.real**2 + part.imag**2), dtype=float) for part in (modes.e, modes.b))
            values = modes.to_maps(modes.e * (self._filter * np.sqrt(1 + np.float32(signal) * self._ratio)))
            values = values[self._footprint].astype(float)
            values -= values.mean()
            rows.append((e - b, e + b, np.mean(values * values * values) / (values.var() ** 1.5 + 1e-300)))
            combined[:, 1] *= -1
        difference, total, skewness = np.transpose(rows)
        return difference, total, skewness

    def estimate_amplitude(self, excess: float) -> float:
        """Return the amplitude of the approximate spectrum, from the fractional `excess` of power over noise."""
        return float(max(2 * excess, 0) * self._weights.sum() / (self._weights * self._ratio).sum())


def score_conventions(survey: Survey, shear: np.ndarray) -> ConventionScores:
    """Score `shear` on `survey`: (bin, component, y, x) or (bin, component, pixel), and 0 where masked."""
    statistics, noise, rng = _ConventionStatistics(survey), ShapeNoise(survey), np.random.default_rng(0)
    difference, total, skewness = statistics(shear)
    # Cosmic variance scatters the skewness too, so its realisations are given the observed power.
    signal = statistics.estimate_amplitude(total[0] / statistics(noise.sample_shear(rng))[1][0] - 1)

    def compute_contrasts(difference: np.ndarray, skewness: np.ndarray) -> list[float]:
        given, mirrored = difference
        return [given - mirrored, given + mirrored, 2 * given, *skewness]

    max_count = np.clip(MAX_NOISE_PIXELS // survey.counts[0].size, *REALISATION_COUNT_RANGE)
    null_samples: list[list[float]] = []
    while True:
        for _ in range(max(len(null_samples), REALISATION_COUNT_RANGE[0])):
            sample = statistics(noise.sample_shear(rng), signal)
            null_samples.append(compute_contrasts(sample[0], sample[2]))
        t = np.array(compute_contrasts(difference, skewness)) / np.sqrt(np.mean(np.square(null_samples), axis=0))
        # The scatter is itself an estimate, so the threshold is that of Student's distribution.
        sigmas = (
            t
            * SIGNIFICANCE_THRESHOLD_SIGMA
            / special.stdtrit(len(null_samples), special.ndtr(SIGNIFICANCE_THRESHOLD_SIGMA))
        )
        is_resolved = np.abs(np.abs(t) - SIGNIFICANCE_THRESHOLD_SIGMA) > 3 * np.abs(t) / np.sqrt(2 * len(null_samples))
        if 2 * len(null_samples) > max_count or is_resolved.all():
            return ConventionScores(*[*sigmas.tolist(), bool(-difference.min() > difference.max())])


def check_conventions(survey: Survey, shear: np.ndarray, settings: ShearSettings) -> dict[str, Any]:
    """Raise if another sign convention fits better. Otherwise return, as JSON, which tests are significant.

    Args:
        survey: The grid and the noise.
        shear: (bin, component, y, x) or (bin, component, pixel), with the flips applied and 0 where masked.
        settings: The configured flips, and `trust_signs`.
    """
    scores = score_conventions(survey, shear)
    axes = min(scores.mirrored, scores.swapped, scores.rotated)
    if min(axes, scores.skewness) < -SIGNIFICANCE_THRESHOLD_SIGMA and not settings.trust_signs:
        raise SimulatorError(
            f"observation: {_describe_mismatch(scores, settings)}. To accept the declared signs, set trust_signs = true"
        )
    return {
        "axes": {"sigma": axes, "verified": axes > SIGNIFICANCE_THRESHOLD_SIGMA},
        "sign": {"sigma": scores.skewness, "verified": min(axes, scores.skewness) > SIGNIFICANCE_THRESHOLD_SIGMA},
    }


def _describe_mismatch(scores: ConventionScores, settings: ShearSettings) -> str:
    def format_flips(toggle_e1: bool, toggle_e2: bool) -> str:
        return f"flip_e1 = {settings.flip_e1 != toggle_e1} and flip_e2 = {settings.flip_e2 != toggle_e2}".lower()

    axes = min(scores.mirrored, scores.swapped, scores.rotated)
    if axes >= -SIGNIFICANCE_THRESHOLD_SIGMA:
        return (
            f"both components have the wrong sign: the mass map's skewness is negative by {-scores.skewness:.1f}σ; "
            f"set {format_flips(True, True)}"
        )
    if scores.is_exchanged:
        return (
            f"the signal is in the B modes, and E - B is larger by {-axes:.1f}σ with the two components exchanged; "
            "exchange their columns or files, and then check flip_e1 and flip_e2"
        )
    toggle_e2 = scores.mirrored_skewness > 0
    remedy = f"set {format_flips(not toggle_e2, toggle_e2)}"
    if abs(scores.mirrored_skewness) < SIGNIFICANCE_THRESHOLD_SIGMA:
        remedy += f", or {format_flips(toggle_e2, not toggle_e2)}: the data cannot distinguish these"
        remedy += ", so consult the survey's documentation"
    return f"one component has the wrong sign: with it flipped, E - B is larger by {-axes:.1f}σ; {remedy}"
