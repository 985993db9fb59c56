"""The local Fisher metric of a distribution, and the non-linear components (Dacunha et al. 2022, arXiv:2112.05737)."""

import numpy as np
from scipy import interpolate, linalg, special

from lensloop.learners.interpret.differences import Differences
from lensloop.learners.interpret.fitting import generate_cross_validated_fits
from lensloop.learners.interpret.samples import Samples

KNOTS = np.linspace(-2.4, 2.4, 7)
"""In σ: where each parameter's quantiles are matched to a Gaussian's."""
CURVE_LENGTH_SIGMA = 2.5
"""Length of a curve in each direction, in σ of the posterior."""
STEP_COUNT = 25


class FisherMetric:
    """F = JᵀJ, with J = ∂z/∂θ of a flow z(θ) to a unit Gaussian, averaged over a few flows."""

    def __init__(self, samples: Samples, rng: np.random.Generator) -> None:
        # Affine layers cannot represent a prior's hard bounds, so each marginal is first mapped to a Gaussian.
        quantiles = np.quantile(
            samples.values, special.ndtr(KNOTS), axis=0, weights=samples.weights, method="inverted_cdf"
        )
        self._marginals = [_fit_marginal_transform(column) for column in quantiles.T]
        self._fits = next(
            generate_cross_validated_fits(
                Differences(samples.replace_values(self._gaussianise_points(samples.values))), 0, rng
            )
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the metric, (point, parameter, parameter), at `points`, (point, parameter)."""
        whiten = self._fits[0].whiten
        inner = whiten.matrix.T * self._gaussianise_points(points, 1)[:, None, :]
        whitened = whiten(self._gaussianise_points(points))
        jacobians = np.array([fit.flow.compute_jacobian(whitened) @ inner for fit in self._fits])
        return np.mean(jacobians.mT @ jacobians, axis=0)

    def _gaussianise_points(self, points: np.ndarray, derivative: int = 0) -> np.ndarray:
        return np.column_stack([f(x, derivative) for f, x in zip(self._marginals, points.T, strict=True)])


def _fit_marginal_transform(quantiles: np.ndarray) -> interpolate.PPoly:
    """Return a smooth increasing map from `quantiles` to KNOTS, with linear extrapolation."""
    x, first = np.unique(quantiles, return_index=True)
    z, secants = KNOTS[first], np.diff(KNOTS[first]) / np.diff(x)
    # Harmonic means of the secants keep a cubic monotone (Fritsch & Butland 1984).
    slopes = np.r_[secants[[0, 0]], 2 / (1 / secants[:-1] + 1 / secants[1:]), secants[[-1, -1]]]
    return interpolate.CubicHermiteSpline(
        np.r_[2 * x[0] - x[1], x, 2 * x[-1] - x[-2]], np.r_[2 * z[0] - z[1], z, 2 * z[-1] - z[-2]], slopes
    )


def trace_nonlinear_components(posterior: FisherMetric, prior: FisherMetric, samples: Samples) -> np.ndarray:
    """Return the integral curves of the solutions u of F_posterior u = α F_prior u, (component, point, parameter).

    The curves intersect at the posterior's median, and the first is the best constrained. Points are
    CURVE_LENGTH_SIGMA / STEP_COUNT apart in σ of the posterior, and NaN outside the range of `samples`.

    Args:
        posterior: The posterior's metric.
        prior: The prior's metric.
        samples: Posterior samples, (row, parameter).
    """
    start = np.quantile(samples.values, 0.5, axis=0, weights=samples.weights, method="inverted_cdf")
    scale, dimension = np.outer(samples.std, samples.std), len(start)

    def solve_eigenproblem(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the metric, 1 / α, and the solutions as columns of unit metric length, in standardised units."""
        metric = posterior(points) * scale
        return metric, *linalg.eigh(prior(points) * scale, metric)

    def transport_directions(
        points: np.ndarray, directions: np.ndarray, eigenvalues: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the solution closest to each of `directions` and to its entry in `eigenvalues`.

        Matching by rank is discontinuous where eigenvalues cross, and matching by direction alone fails where a
        narrow degeneracy curves.
        """
        metric, candidates, solutions = solve_eigenproblem(points)
        overlap = np.einsum("pi,pij,pjk->pk", directions, metric, solutions)
        similarity = np.minimum(candidates, eigenvalues[:, None]) / np.maximum(candidates, eigenvalues[:, None])
        rows, best = np.arange(len(points)), np.abs(overlap * similarity).argmax(1)
        return solutions[rows, :, best] * np.sign(overlap[rows, best, None]), candidates[rows, best]

    path = [np.tile(start, (2 * dimension, 1))]
    _, eigenvalues, solutions = (part[0] for part in solve_eigenproblem(path[0]))
    directions, eigenvalues, step = (
        np.r_[solutions.T, -solutions.T],
        np.tile(eigenvalues, 2),
        CURVE_LENGTH_SIGMA / STEP_COUNT * samples.std,
    )
    for _ in range(STEP_COUNT):
        directions, eigenvalues = transport_directions(path[-1], directions, eigenvalues)
        directions, eigenvalues = transport_directions(path[-1] + step / 2 * directions, directions, eigenvalues)
        path.append(path[-1] + step * directions)
    curves = np.stack(path, axis=1)
    inside = np.all((samples.values.min(0) <= curves) & (curves <= samples.values.max(0)), axis=2)
    curves[~np.logical_and.accumulate(inside, axis=1)] = np.nan
    return np.concatenate([curves[dimension:, :0:-1], curves[:dimension]], axis=1)
