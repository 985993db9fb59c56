import numpy as np
import pytest

from lensloop.learners.compressors.crossfit import cross_fit_compressor
from lensloop.learners.likelihood.context import TrainingContext
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.settings import COMPRESSORS
from tests.support.inputs import toy_problems


def make_context(simulations, width=toy_problems.SIGMA, compressors=tuple(COMPRESSORS)):
    task = toy_problems.make_task(simulations.summary[-1, 0], compressors=compressors)
    posterior = GaussianApproximation(toy_problems.TRUTH, width**2 * np.eye(2))
    return TrainingContext.from_simulations(task, simulations, posterior)


def cross_fit(name, context):
    return cross_fit_compressor(
        name, context.data_fit, context.emulators, context.task.learner, np.random.default_rng(0)
    )


def compute_unexplained_variance(summaries, training):
    """Return the fraction of the parameters' variance that a linear regression on `summaries` does not explain."""
    design = np.column_stack([summaries, np.ones(len(summaries))])
    residuals = training.points - design @ np.linalg.lstsq(design, training.points)[0]
    return residuals.var(0).sum() / training.points.var(0).sum()


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compressor_preserves_information_in_mean(name):
    context = make_context(toy_problems.simulate_around_truth(400))
    compressor = cross_fit(name, context)
    assert compute_unexplained_variance(compressor.summaries, context.training) < 0.06


def test_cross_fitting_does_not_overfit_noise():
    context = make_context(
        toy_problems.simulate_around_truth(64, simulate=lambda theta, rng: rng.standard_normal((len(theta), 100))), 0.5
    )
    compressor = cross_fit("score", context)
    assert compute_unexplained_variance(compressor.summaries, context.training) > 0.75
    # Negative control: a projection that is fitted to the rows that it compresses.
    data = context.training.data
    assert (
        compute_unexplained_variance(data @ np.linalg.lstsq(data, context.training.points)[0], context.training) < 0.6
    )


def test_drift_removal_aligns_folds_for_non_linear_mean():
    def simulate_curved_mean(theta, rng):
        return 300 * np.sin(theta @ toy_problems.SLOPES * toy_problems.SIGMA * 6) + rng.standard_normal(
            (len(theta), 24)
        )

    context = make_context(toy_problems.simulate_around_truth(200, simulate=simulate_curved_mean), 0.01)
    training = context.training
    compressor = cross_fit("score", context)

    outputs = compressor.compressors.compress_by_fold(training.data)

    def compute_scatter(summaries):
        return np.average(np.sum((summaries - outputs.mean(0)) ** 2, axis=1), weights=training.weight)

    # Negative control: each row through its own fold's compressor, with no drift removed.
    uncorrected = outputs[training.fold, np.arange(len(training.fold))]
    assert compute_scatter(compressor.summaries) < min(0.03, compute_scatter(uncorrected) / 2)


def test_covariance_compressor_is_selected_for_parameter_dependent_noise():
    def simulate_noise_only(theta, rng):
        return np.exp(theta[:, :1] + theta[:, 1:] * np.linspace(-2, 2, 48)) * rng.standard_normal((len(theta), 48))

    theta = np.random.default_rng(0).uniform(-0.6, 0.6, (600, 2))
    simulations = toy_problems.make_simulations(theta, simulate_noise_only(theta, np.random.default_rng(1)))
    model, scores = make_context(simulations, 0.1, ("score", "covariance")).select_model(None, np.random.default_rng(0))
    assert model.cross_fit.compressors.name == "covariance" and scores["covariance"] > scores["score"] + 0.4


@pytest.mark.parametrize(("degrees_of_freedom", "expected"), [(2.5, "robust"), (1000, "score")])
def test_robust_compressor_is_selected_only_for_heavy_tails(degrees_of_freedom, expected):
    def simulate_student_noise(theta, rng):
        return theta @ toy_problems.SLOPES + rng.standard_t(degrees_of_freedom, (len(theta), 24))

    context = make_context(
        toy_problems.simulate_around_truth(400, simulate=simulate_student_noise), compressors=("score", "robust")
    )
    assert context.select_model(None, np.random.default_rng(0))[0].cross_fit.compressors.name == expected
