import numpy as np
import pytest

from lensloop.learners.likelihood.corrections import get_member_network
from lensloop.learners.networks.network import TrainingRows, TrainingSchedule
from lensloop.learners.settings import MEMBERS

SCHEDULE = TrainingSchedule(plateau_gain=0.25, max_row_loss_increase=10)


@pytest.mark.parametrize("kind", MEMBERS)
def test_density_starts_as_unit_gaussian_and_stays_normalised_after_training(kind):
    rng, network = np.random.default_rng(0), get_member_network(kind, 3, 2, 48)
    condition, x = rng.uniform(-1, 1, (1500, 2)), rng.standard_normal((1500, 3))
    unit_gaussian_loss = np.sum(x**2 + np.log(2 * np.pi), axis=1) / 2
    np.testing.assert_allclose(
        network.compute_losses(network.initialise_weights(rng), x, condition), unit_gaussian_loss, atol=0.1
    )
    x[:, 1] = condition[:, 0] * x[:, 0] + 0.5 * x[:, 1]
    trained = network.train(TrainingRows(x, condition, np.ones(1500), np.arange(1500) < 400), 0.01, 0.05, rng, SCHEDULE)
    assert trained.history.min() == pytest.approx(unit_gaussian_loss[:400].mean() + np.log(0.5), abs=0.1)
    points = 1.5 * rng.standard_normal((40_000, 3))
    log_proposal = -np.sum(points**2 / 2.25 + np.log(2 * np.pi * 2.25), axis=1) / 2
    mass = np.exp(-network.compute_losses(trained.weights, points, np.full((40_000, 2), 0.5)) - log_proposal).mean()
    assert mass == pytest.approx(1, abs=0.05)
