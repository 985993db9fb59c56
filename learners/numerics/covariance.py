"""Regularised estimation of a covariance matrix from few simulations.

Noise in the covariance shifts a posterior by about √(features / simulations) σ (Dodelson & Schneider 2013), so absent
correlations must be set to zero. Most data vectors are flattened tables, whose correlations form blocks, strides or
bands. Held-out likelihood selects among those structures and ones found by clustering.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.cluster import hierarchy

RIDGE = 1e-9
MAX_CROSS_VALIDATED_FEATURES = 200
"""Above this feature count only one fold is used for validation, since each evaluation costs features³."""


@dataclass(frozen=True)
class CovarianceStructure:
    """The correlations that are kept, and the strength of their shrinkage."""

    groups: np.ndarray
    """(feature,): group labels. Correlations within a group are kept."""
    shrinkage: float = 1.0
    """Multiplies each group's estimated shrinkage intensity."""
    mixing_fraction: float = 0.0
    """Fraction of the tapered sample correlation that is mixed in, across all groups."""
    taper_length: float = np.inf
    """The index distance at which the linear taper reaches 0."""
    factor_count: int = 0
    """Number of leading eigenmodes that are not shrunk, as super-sample variance requires."""
    pooling_length: float = 0.0
    """Over how many neighbouring groups the correlations are averaged, where all groups have one size."""

    def regularise(self, sample: np.ndarray, row_count: float) -> np.ndarray:
        """Return the regularised covariance, (feature, feature).

        Args:
            sample: The sample covariance, (feature, feature).
            row_count: Effective number of independent rows behind `sample`.
        """
        scale = np.sqrt(np.maximum(np.diag(sample), RIDGE * np.diag(sample).mean()))
        correlation = sample / scale / scale[:, None]
        np.fill_diagonal(correlation, 1)
        scale = np.sqrt(_pool_variances(scale**2, row_count))
        size, common = len(scale), np.zeros_like(sample)
        if self.factor_count:
            values, vectors = linalg.eigh(correlation, subset_by_index=(size - self.factor_count - 1, size - 1))
            common = (vectors[:, 1:] * (values[1:] - values[0])) @ vectors[:, 1:].T
        remainder = correlation - common
        shrunk = self._pool_groups(remainder) if self.pooling_length else self._shrink_groups(remainder, row_count)
        if self.mixing_fraction:
            taper = linalg.toeplitz(np.maximum(1 - np.arange(size) / self.taper_length, 0))
            shrunk += self.mixing_fraction * (remainder * taper - shrunk)
        return (shrunk + common + RIDGE * np.eye(size)) * scale * scale[:, None]

    def _pool_groups(self, covariance: np.ndarray) -> np.ndarray:
        """Replace each group's correlations by a kernel average over the groups, as suits tomographic bands."""
        sizes = np.unique(self.groups, return_counts=True)[1]
        if np.ptp(sizes):
            return np.full_like(covariance, np.nan)
        members = np.argsort(self.groups, kind="stable").reshape(len(sizes), -1)
        index, scale = (members[:, :, None], members[:, None]), np.sqrt(np.diag(covariance) + RIDGE)
        kernel = linalg.toeplitz(np.exp(-0.5 * (np.arange(len(sizes)) / self.pooling_length) ** 2))
        result = np.zeros_like(covariance)
        result[index] = np.tensordot(kernel / kernel.sum(1)[:, None], (covariance / scale / scale[:, None])[index], 1)
        return result * scale * scale[:, None]

    def _shrink_groups(self, covariance: np.ndarray, row_count: float) -> np.ndarray:
        """Shrink each group towards its mean correlation, by the intensity of Schäfer & Strimmer 2005."""
        scale = np.sqrt(np.diag(covariance) + RIDGE)
        is_pair, outer = self.groups[:, None] == self.groups, np.outer(scale, scale)
        np.fill_diagonal(is_pair, False)
        values = covariance / outer * is_pair
        squares = values**2
        pair_counts, total, second, fourth = (
            np.bincount(self.groups, row_sums)[self.groups]
            for row_sums in (is_pair.sum(1), values.sum(1), squares.sum(1), np.vecdot(squares, squares))
        )
        mean = total / (pair_counts + 1e-30)
        mean = np.maximum(mean, 0) * np.maximum(1 - 2 / (row_count * pair_counts * mean**2 + 1e-30), 0)
        noise = (pair_counts - 2 * second + fourth) / row_count
        scatter = np.maximum(second - 2 * mean * total + pair_counts * mean**2, 0)
        intensity = np.clip(self.shrinkage * noise / (scatter + 1e-30), 0, 1)
        values *= (1 - intensity)[:, None]
        values += (intensity * mean)[:, None] * is_pair
        np.fill_diagonal(values, 1)
        return values * outer


def _pool_variances(variances: np.ndarray, row_count: float) -> np.ndarray:
    """Shrink log variances towards their mean, as far as their scatter is sampling noise (James & Stein 1961)."""
    deviations = np.log(variances) - np.log(variances).mean()
    intensity = min(1.0, (len(variances) - 1) * 2 / row_count / float(deviations @ deviations + 1e-30))
    shrunk = variances * np.exp(-intensity * deviations)
    return shrunk * np.mean(variances / shrunk)


def _generate_groupings(sample: np.ndarray, positions: np.ndarray, feature_count: int) -> Iterator[np.ndarray]:
    """Yield group labels, (feature,): first from the layout of the data vector, then from clustering `sample`."""
    size = len(positions)
    yield np.zeros(size, int)
    yield np.arange(size)
    # A table may be followed by a few other features, so all small widths are tried in addition to the divisors.
    widths = [
        w
        for w in range(2, feature_count // 2 + 1)
        if feature_count % w == 0 or (w <= 28 and size <= MAX_CROSS_VALIDATED_FEATURES)
    ]
    for width in widths:
        yield positions // width
        if feature_count % width == 0:
            yield positions % width
    if size > 2:
        scale = np.sqrt(np.diag(sample)) + 1e-300
        distance = 1 - np.minimum((sample / scale / scale[:, None]) ** 2, 1)
        tree = hierarchy.linkage(distance[np.triu_indices(size, 1)], "average")
        for cluster_count in np.unique(np.geomspace(2, size - 1, 8).astype(int)):
            yield hierarchy.fcluster(tree, cluster_count, "maxclust")


def select_covariance_structure(
    scatter_matrices: np.ndarray,
    weight_sums: np.ndarray,
    positions: np.ndarray,
    feature_count: int,
    only: CovarianceStructure | None = None,
) -> tuple[CovarianceStructure, float, float]:
    """Select the structure with the best held-out Gaussian likelihood.

    Args:
        scatter_matrices: Each fold's weighted sum of outer products, (fold, feature, feature).
        weight_sums: Each fold's sum of weights, (fold,), where an independent row weighs 1.
        positions: The index of each feature in the whole data vector, (feature,).
        feature_count: The length of the whole data vector.
        only: A structure to score, in place of a search.

    Returns:
        The structure, its held-out loss in nats, and the sum of the weights that this loss covers.
    """
    fold_count = len(scatter_matrices) if len(positions) <= MAX_CROSS_VALIDATED_FEATURES else 1
    training_covariances = (scatter_matrices.sum(0) - scatter_matrices[:fold_count]) / (
        weight_sums.sum() - weight_sums[:fold_count, None, None]
    )
    row_count = max(weight_sums.sum() * (1 - 1 / len(scatter_matrices)), 1)
    held_out_weight = float(weight_sums[:fold_count].sum())

    def compute_loss(structures: list[CovarianceStructure]) -> float:
        total = 0.0
        for structure, sample, held_out, weight in zip(
            structures, training_covariances, scatter_matrices, weight_sums, strict=False
        ):
            factor, error_code = linalg.lapack.dpotrf(structure.regularise(sample, row_count), lower=1)
            if error_code or not np.isfinite(factor[-1, -1]):
                return np.inf
            lower = linalg.lapack.dpotri(factor, lower=1)[0] * held_out
            total += 2 * weight * np.log(np.diag(factor)).sum() + 2 * lower.sum() - np.trace(lower)
        return total

    if only:
        return only, compute_loss([only] * fold_count) / 2, held_out_weight
    # Clustering uses each fold's training rows only; otherwise it would be validated on rows that it was fitted to.
    choices = list(
        zip(*(_generate_groupings(sample, positions, feature_count) for sample in training_covariances), strict=True)
    )
    losses = [compute_loss([CovarianceStructure(groups) for groups in choice]) for choice in choices]
    index = int(np.argmin(losses))
    best, best_loss = [CovarianceStructure(groups) for groups in choices[index]], losses[index]
    changes: list[dict] = [
        *({"factor_count": n} for n in (1, 2, 4) if n < len(positions) / 4),
        *({"shrinkage": s} for s in (0.02, 0.2, 0.5, 2.0, 5.0)),
        *({"pooling_length": length} for length in (0.5, 0.8, 1.3, 2.2, 100)),
        *({"mixing_fraction": b, "taper_length": r} for r in (3, 8, 24, np.inf) for b in (0.15, 0.5, 0.9)),
    ]
    for change in changes:
        trial = [replace(structure, **change) for structure in best]
        if (value := compute_loss(trial)) < best_loss:
            best, best_loss = trial, value
    groups = list(_generate_groupings(scatter_matrices.sum(0), positions, feature_count))[index]
    is_regular = not np.ptp(np.unique(groups, return_counts=True)[1])
    structure = replace(best[0], groups=groups, pooling_length=best[0].pooling_length * is_regular)
    return structure, best_loss / 2, held_out_weight
