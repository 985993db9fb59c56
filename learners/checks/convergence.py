"""The calibrated error: how far each posterior mean is expected to lie from that of unlimited simulations."""

from dataclasses import dataclass

import numpy as np

from lensloop.learners.data.mean_model import Variance
from lensloop.learners.posterior.fit import Fit
from lensloop.learners.posterior.sensitivity import Sensitivity


@dataclass(frozen=True)
class ErrorBudget:
    """Variances in σ² of the posterior, each (function,) as in `Sensitivity`."""

    mean: np.ndarray
    """From the error of the summaries' mean, by its Bayesian posterior."""
    noise: np.ndarray
    """From the sampling error of their covariance."""
    compression: np.ndarray
    """From the error of the compressor, by the jackknife."""
    form: np.ndarray
    """From the choice of model, by the scatter of the members."""

    @property
    def total(self) -> np.ndarray:
        """The root of the sum, in σ."""
        return np.sqrt(self.mean + self.noise + self.compression + self.form)


def compute_error_budget(fit: Fit, sensitivity: Sensitivity) -> ErrorBudget:
    """Propagate each uncertainty of the likelihood to the posterior.

    Args:
        fit: The likelihood and its posterior.
        sensitivity: Of that posterior.
    """
    baseline, members = fit.model.baseline, fit.likelihood.ensemble.members
    mean_fit, term_count = baseline.fit, baseline.ensemble.basis.term_count
    # The summaries' means are fitted to the same rows, so their errors are correlated as their noise is.
    colouring = np.linalg.inv(members[0].whitening)
    colouring /= np.linalg.norm(colouring, axis=0)
    derivatives, point_variance, parts = sensitivity.to_mean * baseline.unit[:, None], np.zeros(len(baseline.unit)), []
    for band, solution in zip(mean_fit.bands, mean_fit.solutions, strict=True):
        parts.append(derivatives[:, band] @ solution.root[:term_count])
        point_variance[band] = mean_fit.get_variances(solution)[Variance.POINT]
    mean = np.sum((colouring @ np.concatenate(parts, axis=1)) ** 2, axis=(1, 2))
    mean += (sensitivity.to_summaries * baseline.unit) ** 2 @ point_variance
    # The expensive simulations have corrected the offset of the cheap mean, and only the error of its shape remains.
    shape = sensitivity.to_mean - sensitivity.to_summaries[..., None] * mean_fit.model.terms[fit.nearest_indices].mean(
        0
    )
    mean += np.sum(np.einsum("fst,tps->fps", shape, baseline.prior_error) ** 2, axis=(1, 2))
    noise = 2 * sensitivity.to_covariance * baseline.covariance_variance
    compression = np.vecdot(sensitivity.to_summaries @ fit.model.cross_fit.excess_covariance, sensitivity.to_summaries)

    # The jackknife misses the squared bias of a regularised compressor, which is about as large as its variance. So
    # that of a typical vector is added to that of the observation, which is larger where the model fits it badly.
    if (drift := fit.model.cross_fit.drift) is not None:
        observed = fit.training.standardiser(fit.context.task.observed[None])
        by_fold = fit.model.cross_fit.compressors.compress_by_fold(observed)[:, 0]
        shifts = sensitivity.to_summaries @ (by_fold - by_fold.mean(0)).T
        shifts -= np.einsum("fst,tks->fk", sensitivity.to_mean, drift)
        compression += (len(by_fold) - 1) * shifts.var(1)

    values = fit.coordinates.space.append_derived(fit.coordinates.to_parameters(fit.estimate.samples))
    centre = fit.shares @ values.mean(1)
    variances = np.mean((values - centre) ** 2, axis=1)
    variance = fit.shares @ variances + 1e-300
    scatter = fit.shares @ np.hstack([(values.mean(1) - centre) ** 2 / variance, (variances / variance - 1) ** 2 / 4])
    return ErrorBudget(mean, noise, compression, scatter)
