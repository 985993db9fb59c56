"""Density estimates and their contours, against distributions with known answers."""

import numpy as np
import pytest

from lensloop.orchestrator.plotting.density import UNBOUNDED, estimate_density
from tests.support.contours import compute_enclosed_fraction


def sample_banana(rng, count):
    x = rng.uniform(0.15, 0.7, count)
    return np.column_stack([x, rng.normal(0.8, 0.01, count) / np.sqrt(x / 0.3)])


def sample_bimodal(rng, count):
    return rng.normal(0, 0.1, (count, 2)) + rng.choice([-1, 1], (count, 1)) * [1, 0.3]


def sample_ring(rng, count):
    angle, radius = rng.uniform(0, 2 * np.pi, count), rng.normal(1, 0.1, (count, 1))
    return radius * np.column_stack([np.cos(angle), np.sin(angle)])


def sample_small_gaussian(rng, count):
    return rng.normal(1e-9, 1e-11, (count, 2))


@pytest.mark.parametrize("sample", [sample_banana, sample_bimodal, sample_ring, sample_small_gaussian])
def test_credible_region_encloses_nominal_fraction_of_held_out_samples(sample):
    rng = np.random.default_rng(0)
    training, held_out = sample(rng, 10_000), sample(rng, 10_000)
    bounds = [(0.15, 0.7) if sample is sample_banana else UNBOUNDED, UNBOUNDED]
    density = estimate_density(training.T, np.ones((1, len(training))), bounds)
    for level in (0.68, 0.95):
        rings = density.find_credible_region(level)
        assert compute_enclosed_fraction(rings, held_out) == pytest.approx(level, abs=0.025)
    assert compute_enclosed_fraction(density.find_credible_region(0.95), held_out + 3 * held_out.std(0)) < 0.5


def test_uniform_marginal_is_flat_up_to_prior_bounds():
    x = np.random.default_rng(0).random((1, 20_000))
    assert estimate_density(x, np.ones_like(x), [(0, 1)]).density[0] == pytest.approx(1, abs=0.08)
    assert estimate_density(x, np.ones_like(x), [UNBOUNDED]).density[0].min() < 0.1
