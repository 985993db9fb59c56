import numpy as np
import pytest

from lensloop.learners.cnn.summary_regression import fit_nonlinear_ridge, fit_ridge


def test_errors_are_those_of_new_groups():
    rng, groups = np.random.default_rng(0), np.arange(60).repeat(8)
    targets = rng.standard_normal((60, 2))[groups]
    # These identify a group, so a regression that had seen its other rows would recover both targets.
    shared_noise = rng.standard_normal((60, 80))[groups]
    measurements = targets[:, :1] + rng.standard_normal((480, 24))
    features = np.column_stack([1e-9 * measurements, shared_noise, np.ones(480)])
    errors = (fit_ridge(features, targets, groups)[0] - targets).std(0) / targets.std(0)
    assert errors[0] < 0.5
    assert errors[1] == pytest.approx(1, abs=0.1)
    assert (fit_ridge(features, targets, np.arange(480))[0] - targets).std(0)[1] < 0.1


def test_single_group_gives_mean():
    targets = np.array([[1.0], [3.0]])
    np.testing.assert_array_equal(fit_ridge(targets, targets, np.zeros(2, int))[0], [[2], [2]])


def test_curved_function_is_predicted_equally_for_held_out_and_new_rows():
    rng = np.random.default_rng(0)
    features = np.exp(rng.uniform(-1, 1, (3000, 1)) + 0.1 * rng.standard_normal((3000, 6)))
    targets = np.log(features).mean(1, keepdims=True) + 0.01 * rng.standard_normal((3000, 1))
    errors = {}
    for fit in (fit_ridge, fit_nonlinear_ridge):
        held_out, predict = fit(features[:2000], targets[:2000], np.arange(250).repeat(8))
        errors[fit] = (held_out - targets[:2000]).std(), (predict(features[2000:]) - targets[2000:]).std()
        assert errors[fit][1] == pytest.approx(errors[fit][0], rel=0.15)
    assert errors[fit_nonlinear_ridge][0] < 0.2 * errors[fit_ridge][0]
