"""Tension statistics for Gaussian posteriors (Raveri & Hu 2019, arXiv:1806.04649)."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from lensloop.learners.interpret.samples import Samples

MIN_VARIANCE_REDUCTION = 0.05
"""A direction is constrained if its variance falls by this fraction. Less is within the chains' sampling noise."""
MAX_VARIANCE_RATIO = 100.0
"""Above this variance ratio a single chain barely constrains a direction, and is rarely Gaussian along it."""


@dataclass(frozen=True)
class Statistic:
    """A value that follows χ² if the experiments agree."""

    value: float
    dof: int

    @property
    def sigma(self) -> float:
        if not self.dof:
            return 0.0
        if (p_value := special.chdtrc(self.dof, self.value)) > 0:
            return convert_log_p_to_sigma(np.log(p_value))
        # The leading term of the tail, where the exact value underflows.
        half_dof = self.dof / 2
        return convert_log_p_to_sigma(
            special.xlogy(half_dof - 1, self.value / 2) - self.value / 2 - special.gammaln(half_dof)
        )


def convert_log_p_to_sigma(log_p_value: float) -> float:
    """Return n such that a Gaussian variable lies outside ± nσ with the given probability.

    Args:
        log_p_value: Natural logarithm of the two-sided p-value.
    """
    return float(abs(special.ndtri_exp(min(log_p_value, 0.0) - np.log(2))))


def compute_shift_statistic(shift: np.ndarray, covariance: np.ndarray) -> Statistic:
    """Return Δᵀ C⁻¹ Δ, with one degree of freedom per parameter.

    Args:
        shift: Δ, (parameter,).
        covariance: C, (parameter, parameter).
    """
    scale = np.sqrt(np.diag(covariance))
    scaled = shift / scale
    return Statistic(float(scaled @ np.linalg.solve(covariance / np.outer(scale, scale), scaled)), len(shift))


def compute_q_dm(first: Samples, second: Samples, prior: Samples | None = None) -> Statistic:
    """Return the difference in means, Q_DM = Δᵀ C⁻¹ Δ, with C = C₁ + C₂ − C₁ Π⁻¹ C₂ − C₂ Π⁻¹ C₁.

    C vanishes along directions that neither experiment constrains. Those are excluded from the degrees of freedom.

    Args:
        first: Posterior samples of one experiment, with covariance C₁.
        second: Posterior samples of an independent experiment, with covariance C₂.
        prior: Samples of the shared prior, with covariance Π. By default the prior is infinitely wide.
    """
    shift, total = first.mean - second.mean, first.covariance + second.covariance
    if prior is None:
        return compute_shift_statistic(shift, total)
    scale = np.outer(prior.std, prior.std)
    shared = first.covariance / scale @ np.linalg.solve(prior.covariance / scale, second.covariance / scale)
    variance_fractions, directions = linalg.eigh(total / scale - shared - shared.T, total / scale)
    kept = variance_fractions > MIN_VARIANCE_REDUCTION / 2
    return Statistic(
        float(np.sum((shift / prior.std @ directions[:, kept]) ** 2 / variance_fractions[kept])), int(kept.sum())
    )


def compute_q_udm(single: Samples, joint: Samples) -> Statistic:
    """Return the update difference in means, Q_UDM = Δᵀ (C₁ − C₁₂)⁻¹ Δ, over the directions that the update
    constrains.

    Args:
        single: Posterior samples of one experiment, with covariance C₁.
        joint: Posterior samples of both experiments, with covariance C₁₂.
    """
    scale = np.outer(joint.std, joint.std)
    variance_ratios, directions = linalg.eigh(single.covariance / scale, joint.covariance / scale)
    kept = (variance_ratios > 1 + MIN_VARIANCE_REDUCTION) & (variance_ratios < MAX_VARIANCE_RATIO)
    shift = (single.mean - joint.mean) / joint.std @ directions[:, kept]
    return Statistic(float(np.sum(shift**2 / (variance_ratios[kept] - 1))), int(kept.sum()))
