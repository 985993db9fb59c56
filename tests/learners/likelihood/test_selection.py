import numpy as np
import pytest

from lensloop.learners.likelihood.context import TrainingContext
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.records import Task
from tests.support.inputs import toy_problems


@pytest.mark.parametrize("does_covariance_vary", [False, True])
def test_many_gaussian_features_get_only_linear_compression(does_covariance_vary):
    rng = np.random.default_rng(0)
    theta, slopes = rng.uniform(-1, 1, (300, 2)), 0.4 * rng.standard_normal((2, 600))
    log_width = does_covariance_vary * np.outer(theta[:, 0], rng.choice([-1, 1], 600))
    simulations = toy_problems.make_simulations(theta, rng.normal(theta @ slopes, np.exp(log_width)))
    posterior = GaussianApproximation(np.zeros(2), 0.01 * np.eye(2))
    context = TrainingContext.from_simulations(Task(toy_problems.BOX, np.zeros(600), 0), simulations, posterior)
    assert (context.list_compressors() == ["score"]) != does_covariance_vary
