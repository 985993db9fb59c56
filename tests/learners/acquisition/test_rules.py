import numpy as np
import pytest

from lensloop.learners.acquisition.candidates import CandidateSet
from lensloop.learners.acquisition.rules import acquire_from_tempered, complete_default_batch
from lensloop.learners.posterior.estimate import WeightedPoints
from lensloop.learners.priors.coordinates import Coordinates
from tests.support.inputs.toy_problems import BOX

POSTERIOR_WIDTH = 0.05


def measure_batch_variance(rule, temperature):
    """The variance of a batch over that of the posterior, for members whose likelihoods differ by 20% everywhere."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (50_000, 2))
    log_ratio = rng.normal(-np.sum((points / POSTERIOR_WIDTH) ** 2, axis=1) / 2, 0.2, (4, len(points)))
    cloud = WeightedPoints(points, np.full_like(points, 0.01), np.zeros(len(points)), log_ratio)
    candidates = CandidateSet(Coordinates(BOX), cloud, np.full(4, 0.25), temperature, points[:0], None, rng)
    return rule(candidates, 1000).var() / POSTERIOR_WIDTH**2


def test_default_batch_stays_near_posterior_if_networks_are_in_use():
    assert measure_batch_variance(complete_default_batch, 1.3) == pytest.approx(1.3, rel=0.2)
    assert measure_batch_variance(acquire_from_tempered, 1.3) > 2.2


def test_default_batch_is_tempered_without_networks():
    assert measure_batch_variance(complete_default_batch, 5) == pytest.approx(10, rel=0.2)
