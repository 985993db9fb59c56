"""Bring hidden nuisance parameters to their prior, where a suite did not draw them from it.

The learner marginalises such a parameter by not seeing it, which is right only if each row has its own draw from the
prior. Otherwise the data's dependence on it is fitted, and each row is moved to a new draw:
x' = μ(θ, n') + (x − μ(θ, n)) · s(θ, n') / s(θ, n), where s is the size of the noise.
"""

from dataclasses import replace

import numpy as np
import scipy
from scipy import linalg

from lensloop.learners.data.emulator import fit_data
from lensloop.learners.data.groups import label_equal_rows
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.errors import LearnerError
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import ParameterSpace

REFERENCE_DRAW_COUNT = 4096
SIGNIFICANCE_LEVEL = 0.002
MIN_COVERED_MASS = 0.75
"""Of a nuisance parameter's prior, within the range of its simulated values."""
MAX_FITTED_PARAMETERS = 60


def transport_nuisance(
    training: TrainingSet, theta: np.ndarray, space: ParameterSpace
) -> tuple[TrainingSet, list[str]]:
    """Move rows to new draws of the hidden parameters, if theirs repeat or do not follow the prior.

    Args:
        training: The rows.
        theta: The free parameters of each row, (row, parameter).
        space: Gives the priors.

    Returns:
        The new training set, and the names of the parameters that were drawn again.

    Raises:
        LearnerError: If a parameter's values cover too little of its prior.
    """
    names = [name for name in space.names if name not in space.inferred]
    if not names:
        return training, []
    columns = [space.names.index(name) for name in names]
    reference = sample_prior_sobol(space, max(REFERENCE_DRAW_COUNT, len(theta)), 0)[:, columns]
    values = theta[:, columns]
    if _follows_prior(training, values, reference):
        return training, []
    for name, column, draws in zip(names, values.T, reference.T, strict=True):
        if (covered := np.mean((column.min() <= draws) & (draws <= column.max()))) < MIN_COVERED_MASS:
            raise LearnerError(
                f"parameters.{name} has nuisance = true, but its simulated values, {column.min():g} to "
                f"{column.max():g}, cover {covered:.0%} of its prior; expected at least {MIN_COVERED_MASS:.0%}. Narrow "
                "the prior to that range, fix the parameter, or import simulations that cover the prior"
            )
    if len(space.names) > MAX_FITTED_PARAMETERS:
        raise LearnerError(
            "the simulated values of the nuisance parameters repeat or do not follow their priors, which can be "
            f"corrected for up to {MAX_FITTED_PARAMETERS} free parameters, not {len(space.names)}; fix some"
        )
    # The prior is widened, so that a value in its tail does not count as far from the posterior.
    prior, posterior = GaussianApproximation.from_points(reference), training.posterior_gaussian
    joint = GaussianApproximation(
        np.r_[posterior.mean, prior.mean], linalg.block_diag(posterior.covariance, 4 * prior.covariance)
    )
    fit = fit_data(replace(training, row_points=np.hstack([training.row_points, values]), posterior_gaussian=joint))
    draws = np.random.default_rng(0).permutation(reference[: len(theta)])
    old, new = (fit.model.basis.evaluate(np.hstack([training.row_points, each])) for each in (values, draws))
    ratio = np.sqrt(fit.model.compute_noise_scale(new) / fit.model.compute_noise_scale(old))
    data = new @ fit.coefficients + (training.data - old @ fit.coefficients) * ratio[:, None]
    return replace(training, data=data), names


def _follows_prior(training: TrainingSet, values: np.ndarray, reference: np.ndarray) -> bool:
    """Test that each seed has its own draw, that the draws follow the prior, and that they ignore the point."""
    labels = label_equal_rows(values)
    first = np.unique(labels, return_index=True)[1]
    if len(first) < 0.9 * training.groups.seed_count:
        return False
    values, points = values[first], training.row_points[first]
    p_values = list(scipy.stats.ks_2samp(values, reference, axis=0, method="asymp").pvalue)
    correlation = np.corrcoef(values.T, points.T)[: values.shape[1], values.shape[1] :]
    p_values.extend(2 * scipy.stats.norm.sf(abs(np.nan_to_num(correlation)).ravel() * np.sqrt(len(first))))
    # The mean and the width are what a Gaussian likelihood feels, and the test above has little power for a width.
    z = (values - reference.mean(0)) / reference.std(0)
    p_values.extend(
        2 * scipy.stats.norm.sf(abs(np.r_[z.mean(0), np.log(z.var(0) + 1e-300) / np.sqrt(2)]) * np.sqrt(len(z)))
    )
    return min(p_values) * values.shape[1] > SIGNIFICANCE_LEVEL
