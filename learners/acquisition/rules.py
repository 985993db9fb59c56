"""The built-in acquisition rules, and the proposal of a batch."""

from typing import Protocol

import numpy as np
from scipy import special

from lensloop.learners.acquisition.candidates import CandidateSet

MAX_NETWORK_TEMPERATURE = 3.0
"""The temperature at which the networks gain 0.25 nats over the Student-t members."""


class AcquisitionRule(Protocol):
    """A function that selects the points to simulate next."""

    def __call__(self, candidates: CandidateSet, count: int) -> np.ndarray:
        """Return points in learning coordinates, (count, parameter).

        Args:
            candidates: The candidate points and the ensemble's values at them.
            count: Number of points to select.
        """


def compute_log_disagreement(log_ratio: np.ndarray, stacking_weights: np.ndarray, temperature: float) -> np.ndarray:
    """Return the log standard deviation of the members' tempered posteriors, (point,).

    At temperature 1 this is the rule of Järvenpää et al. 2019. A higher temperature favours more distant points, which
    constrain the gradient of the mean that the compressor needs.

    Args:
        log_ratio: Each member's ln(posterior / prior), (member, point).
        stacking_weights: Weights of the members, (member,), with a sum of 1.
        temperature: Divisor of `log_ratio`.
    """
    tempered = log_ratio / temperature
    peak = tempered.max(0)
    density = np.exp(tempered - peak)
    return peak + np.log(stacking_weights @ (density - stacking_weights @ density) ** 2 + 1e-12) / 2


def acquire_by_disagreement(candidates: CandidateSet, count: int) -> np.ndarray:
    """Draw from the prior times the standard deviation of the members' tempered posteriors.

    Args:
        candidates: The candidate points and the ensemble's values at them.
        count: Number of points to select.
    """
    return candidates.spread(
        compute_log_disagreement(candidates.cloud.log_ratio, candidates.stack, candidates.temperature), count
    )


def acquire_from_posterior(candidates: CandidateSet, count: int) -> np.ndarray:
    """Draw from the stacked posterior.

    Args:
        candidates: The candidate points and the ensemble's values at them.
        count: Number of points to select.
    """
    return candidates.spread(_stack_log_ratios(candidates), count)


def acquire_from_tempered(candidates: CandidateSet, count: int) -> np.ndarray:
    """Draw from the stacked posterior, tempered to about the width of `acquire_by_disagreement`.

    Args:
        candidates: The candidate points and the ensemble's values at them.
        count: Number of points to select.
    """
    return candidates.spread(_stack_log_ratios(candidates) / (2 * candidates.temperature), count)


def complete_default_batch(candidates: CandidateSet, count: int) -> np.ndarray:
    """Choose the points that the expected gain leaves: by disagreement if networks are in use, or else tempered.

    Args:
        candidates: The candidate points and the ensemble's values at them.
        count: Number of points to select.
    """
    # Networks learn only from nearby simulations, and most points of the tempered posterior are too far for them.
    rule = acquire_by_disagreement if candidates.temperature < MAX_NETWORK_TEMPERATURE else acquire_from_tempered
    return rule(candidates, count)


def acquire_from_prior(candidates: CandidateSet, count: int) -> np.ndarray:
    """Draw from the prior, ignoring the posterior.

    Args:
        candidates: The candidate points and the ensemble's values at them.
        count: Number of points to select.
    """
    return candidates.sample_prior(count)


def _stack_log_ratios(candidates: CandidateSet) -> np.ndarray:
    return special.logsumexp(candidates.cloud.log_ratio, axis=0, b=candidates.stack[:, None])
