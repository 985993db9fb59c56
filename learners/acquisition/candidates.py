"""The input of an acquisition rule, and sampling from its candidate points."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.spatial import distance

from lensloop.learners.acquisition.failures import FailureMap
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.posterior.estimate import WeightedPoints
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.design import sample_prior_sobol

OVERSAMPLING_FACTOR = 6
"""Points drawn for each point that kernel herding selects."""
MAX_HERDING_COUNT = 256
"""Larger batches skip kernel herding, since systematic resampling already spreads them evenly."""


@dataclass(frozen=True)
class CandidateSet:
    """Candidate points with the ensemble's values at them. Users' rules rely on the names in docs/extending.md."""

    coordinates: Coordinates
    cloud: WeightedPoints
    """The candidates, in learning coordinates."""
    stack: np.ndarray
    """(member,): the stacking weights."""
    temperature: float
    """Ratio of the variance of the region to simulate to that of the posterior; at least 1."""
    pending: np.ndarray
    """(point, parameter): unfinished simulations, in learning coordinates."""
    failures: FailureMap | None
    """The local failure rate, or None if failures do not depend on the parameters."""
    rng: np.random.Generator

    def sample_prior(self, count: int) -> np.ndarray:
        """Draw a Sobol design from the prior, with rejection of regions where the simulator fails.

        Args:
            count: Number of points.

        Returns:
            Points in learning coordinates, (count, parameter).
        """
        draw_count = count * (20 if self.failures else 1)
        points = self.coordinates.from_theta(sample_prior_sobol(self.coordinates.space, draw_count, self.rng))
        is_rejected = self.rng.random(draw_count) > self.compute_acceptance(points)
        return points[np.argsort(is_rejected, kind="stable")[:count]]

    def spread(self, log_factor: np.ndarray, count: int) -> np.ndarray:
        """Draw evenly spaced points from the density prior × exp(`log_factor`), avoiding failures and pending points.

        Args:
            log_factor: Log of the factor at each point of `cloud`, (point,), up to a constant.
            count: Number of points.

        Returns:
            Points in learning coordinates, (count, parameter).
        """
        weights = special.softmax(self.cloud.log_prior_mass + log_factor) * self.compute_acceptance(self.cloud.points)
        indices = resample_systematic(
            weights, count if count > MAX_HERDING_COUNT else max(OVERSAMPLING_FACTOR * count, 256), self.rng
        )
        points = self.coordinates.jitter_points(self.cloud.points[indices], self.cloud.extent[indices], self.rng)
        return points if count > MAX_HERDING_COUNT else points[self._select_by_herding(points, count)]

    def compute_acceptance(self, points: np.ndarray) -> np.ndarray:
        """Return the probability with which each point may be proposed, given the failures near it.

        Args:
            points: (point, parameter), in learning coordinates.
        """
        # The floor of 1e-4 keeps sampling a region that was wrongly classified as failing, so the map can recover.
        return np.maximum((1 - self.failures(points)) ** 4, 1e-4) if self.failures else np.ones(len(points))

    def _select_by_herding(self, points: np.ndarray, count: int) -> list[int]:
        """Return `count` indices of `points` by kernel herding (Chen, Welling & Smola 2010).

        Each step selects the point at which the kernel density of the selected and pending points is furthest below
        that of `points`.
        """
        posterior_gaussian = GaussianApproximation.from_points(points)
        whitened, pending = posterior_gaussian.whiten(points), posterior_gaussian.whiten(self.pending[-count:])
        squared_distances = distance.cdist(whitened, whitened, "sqeuclidean")
        bandwidth = 2 * np.quantile(squared_distances[:128], min(0.5, 2 / count)) + 1e-12
        kernel = np.exp(-squared_distances / bandwidth)
        selected_density = np.exp(-distance.cdist(whitened, pending, "sqeuclidean") / bandwidth).sum(1)
        target_density, selected = (kernel.sum(1) - 1) / (len(points) - 1), list[int]()
        for selected_count in range(len(pending), len(pending) + count):
            deficit = target_density * (selected_count + 1) - selected_density
            deficit[selected] = -np.inf
            selected.append(int(np.argmax(deficit)))
            selected_density += kernel[selected[-1]]
        return selected
