from dataclasses import asdict

import numpy as np
import pytest

from lensloop.learners.numerics.covariance import select_covariance_structure
from lensloop.learners.numerics.normality import measure_structure
from lensloop.learners.numerics.smoothing import generate_kernels, select_direction_filter


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda noise, z: noise, None),
        (lambda noise, z: 0.9 * noise + 0.6 * np.sin(2 * z), "has_varying_mean"),
        (lambda noise, z: noise * np.sqrt(1 + 0.8 * np.tanh(3 * z)), "has_varying_covariance"),
        (lambda noise, z: (noise**2 - 1) / np.sqrt(2), "is_skewed"),
        (lambda noise, z: 0.95 * np.sign(noise) + 0.1 * noise, "has_light_tails"),
    ],
)
def test_residual_structure_is_detected_by_kind(transform, expected):
    noise, condition = np.random.default_rng(0).standard_normal((2, 400, 2))
    structure = asdict(measure_structure(transform(noise, condition), condition, np.ones(400), np.arange(400)))
    assert structure[expected] if expected else not any(structure.values())


@pytest.mark.parametrize("is_smooth", [True, False])
def test_direction_is_filtered_only_if_smooth(is_smooth):
    rng = np.random.default_rng(0)
    truth = np.outer(np.sin(np.linspace(0, 3, 12)), [1, 1.2, 0.8, 0.9, 1.1]).ravel()
    truth = (truth if is_smooth else rng.permutation(truth) * rng.choice([-1, 1], 60))[:, None] / np.linalg.norm(truth)
    noise, measured = np.array([0.003]), truth + np.sqrt(0.003) * rng.standard_normal((60, 1))
    kernels = generate_kernels(np.arange(60), 60, np.ones(60))
    smoother = select_direction_filter(kernels, np.eye(60), measured / np.linalg.norm(measured), noise)
    assert (smoother is not None) == is_smooth
    if smoother:
        filtered = smoother.filter_directions(np.eye(60), measured, noise)
        assert np.sum((filtered - truth) ** 2) < 0.4 * np.sum((measured - truth) ** 2)


@pytest.mark.parametrize("are_blocks_equal", [True, False])
def test_correlations_are_pooled_only_over_similar_blocks(are_blocks_equal):
    rng = np.random.default_rng(0)
    mixing = np.eye(5) + rng.standard_normal((1 if are_blocks_equal else 8, 5, 5))
    rows = np.einsum("frbi,bij->frbj", rng.standard_normal((4, 12, 8, 5)), np.broadcast_to(mixing, (8, 5, 5)))
    rows = rows.reshape(4, 12, 40)
    structure = select_covariance_structure(rows.mT @ rows, np.full(4, 12.0), np.arange(40), 40)[0]
    assert len(set(structure.groups)) == 8 and (structure.pooling_length > 1) == are_blocks_equal
