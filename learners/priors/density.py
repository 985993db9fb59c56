"""The prior's density."""

from collections.abc import Sequence

import numpy as np

from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import ParameterSpace


def compute_log_prior(coordinates: Coordinates, points: np.ndarray) -> np.ndarray:
    """Compute the log density in learning coordinates, up to a constant.

    Args:
        coordinates: Give the prior.
        points: (point, parameter).

    Returns:
        (point,); minus infinity outside the prior.
    """
    space = coordinates.space
    with np.errstate(invalid="ignore", divide="ignore"):
        parameters = coordinates.to_parameters(points)
        density = coordinates.compute_log_jacobian(points) + compute_log_density(space, space.inferred, parameters)
    return np.where(space.is_in_support(parameters), density, -np.inf)


def compute_log_density(space: ParameterSpace, names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """Compute the log density of the prior of some parameters in their own units, up to a constant.

    Args:
        space: Gives the priors.
        names: Free parameters.
        values: (point, name). The result, (point,), is valid only where `space.is_in_support` holds.
    """
    priors = [space.priors[name] for name in names]
    with np.errstate(invalid="ignore", divide="ignore"):
        density = -np.log(values[:, [prior.log_uniform is not None for prior in priors]]).sum(1)
        for column, prior in zip(values.T, priors, strict=True):
            if prior.density:
                density += np.log(np.interp(column, *np.array(prior.density).T))
    if normal := [index for index, prior in enumerate(priors) if prior.normal]:
        mean, width = np.array([priors[index].normal for index in normal]).T
        z = (values[:, normal] - mean) / width
        density -= np.vecdot(z @ np.linalg.inv(space.get_correlation([names[i] for i in normal])), z) / 2
    return density
