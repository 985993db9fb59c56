"""The representation of a posterior that the grid and the sampler share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class WeightedPoints:
    """Weighted points that cover the prior, and are densest near the posterior."""

    points: np.ndarray
    """(point, parameter), in learning coordinates."""
    extent: np.ndarray
    """(point, parameter): the side lengths of the cell that each point represents."""
    log_prior_mass: np.ndarray
    """(point,): the log prior mass of each cell, up to a constant."""
    log_ratio: np.ndarray
    """(member, point): ln(posterior / prior)."""


@dataclass(frozen=True)
class PosteriorEstimate:
    """The posterior, from a grid or from the sampler."""

    samples: np.ndarray
    """(member, sample, parameter): equally weighted draws from each member's posterior, in learning coordinates."""
    edges: np.ndarray
    """(axis, edge): the cell edges of a grid over one or two learning coordinates."""
    mass: np.ndarray
    """(member, cell) or (member, cell, cell): each member's posterior mass on that grid."""
    log_evidence: np.ndarray
    """(member,), up to a constant that is equal for all members."""
    cloud: WeightedPoints
    """The candidate points for acquisition."""
    method: dict[str, Any] = field(default_factory=lambda: {"name": "grid", "passed": True})
    """The method's name and its convergence diagnostics, as stored."""
