import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from lensloop.learners.cnn.architectures import ResNet18, _pool_maxima, compute_band_powers
from lensloop.learners.cnn.training import get_cnn_trainer
from lensloop.learners.settings import MapNetworkSettings


def test_resnet_18_has_published_weight_count():
    body = jax.eval_shape(lambda: ResNet18(jax.random.key(0), 3))
    assert jax.eval_shape(lambda b: ravel_pytree(b)[0], body).size == pytest.approx(11.17e6, rel=0.002)
    assert jax.eval_shape(lambda b, x: b(x), body, np.zeros((2, 224, 224, 3), "f")).shape == (2, 512)


def test_max_pooling_matches_reduce_window_on_odd_and_even_sides():
    x = np.random.default_rng(0).standard_normal((2, 7, 10, 3), np.float32)
    expected = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    np.testing.assert_array_equal(jax.jit(_pool_maxima)(x), expected)


def test_band_powers_of_waves_are_their_covariance():
    y, x = np.indices((48, 16))
    fine, coarse = np.cos(2 * np.pi * (y / 4 + x / 4)), np.sin(2 * np.pi * x / 16)
    maps = np.stack([2 * fine + coarse, -fine], axis=-1)[None].astype(np.float32)
    actual = jax.jit(compute_band_powers, static_argnums=1)(maps, 3).reshape(3, 3)
    np.testing.assert_allclose(actual, [[2, -1, 0.5], [0, 0, 0], [0.5, 0, 0]], atol=1e-5)


def test_network_stored_by_first_release_gives_same_outputs():
    weights = 0.2 * np.sin(np.arange(6544, dtype="f"))
    weights[-56:] = 0.01  # The features' variances.
    image = np.cos(np.arange(400.0) ** 2).reshape(1, 20, 20)
    outputs = get_cnn_trainer(MapNetworkSettings(), 1, 2, 0).compute_outputs(weights, [image])
    # Computed with release 0.1.0.
    np.testing.assert_allclose(outputs, [[5.61013, 2.88192]], atol=1e-4)
