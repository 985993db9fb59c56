import jax
import numpy as np
import pytest

from lensloop.learners.cnn import batches
from lensloop.learners.cnn.batches import BatchLayout, TrainingExamples, sample_batch, upload_noise_basis, upload_pool
from lensloop.learners.cnn.inputs import Maps

SHAPE, TILE_COUNT = (2, 20, 4), 5
NOISE_RMS = np.repeat([1, 2, 3, 4, 5], 4)[:, None]
SIMULATION_VALUES = np.array([100.0, 200.0, 300.0])


def sample_noise(count, rng):
    return NOISE_RMS * rng.standard_normal((count, *SHAPE))


MAPS = Maps([], [], np.zeros(SHAPE), sample_noise, [(1, 1, False)], example_tile_count=2)


def make_examples():
    """A pixel holds its simulation's value plus its realisation's index, as do the targets. The suite is ragged."""
    targets = [value + np.arange(count)[:, None] for value, count in zip(SIMULATION_VALUES, (4, 3, 1), strict=True)]
    clean = [np.full((2, *SHAPE), value) for value in SIMULATION_VALUES]
    noisy = [rows[..., None, None] + np.zeros(SHAPE) for rows in targets]
    return TrainingExamples(clean, SIMULATION_VALUES[:, None], noisy, targets, [rows + 0.5 for rows in targets])


def test_batches_pair_maps_with_targets_and_have_noise_of_shared_tiles():
    rng, layout = np.random.default_rng(0), BatchLayout(512, 32, 2, ((1, 1, False),))
    (pool, is_complete), noise_basis = upload_pool(make_examples(), MAPS, 3, rng), upload_noise_basis(MAPS, rng)
    sample, seen_rms = jax.jit(lambda key: sample_batch(key, pool, noise_basis, layout)), set()
    assert is_complete
    for seed in range(12):
        maps, targets, estimates = map(np.asarray, sample(jax.random.key(seed)))
        fresh, stored = maps[:512], maps[512:, 0, 0, 0]
        signal = fresh.mean((1, 2, 3)).round(-2)
        assert set(signal) == set(SIMULATION_VALUES) and len(set(stored)) > 4
        assert np.ptp(targets[:, 0] - np.r_[signal, stored]) < 1e-3
        assert targets.mean() == pytest.approx(200)
        np.testing.assert_allclose(estimates, targets[512:] + 0.5)
        noise = (fresh - signal[:, None, None, None]).reshape(512, 2, -1)
        rms = noise.std((0, 2))
        np.testing.assert_allclose(rms, rms.round(), rtol=0.04)
        assert len(np.unique(noise[:, 0], axis=0)) == 512 and rms.round()[0] != rms.round()[1]
        seen_rms |= set(rms.round())
    assert len(seen_rms) == TILE_COUNT


def test_pool_over_memory_limit_holds_random_parts(monkeypatch):
    monkeypatch.setattr(batches, "MAX_POOL_BYTES", 2 * batches.MIN_POOL_SIZE * MAPS.observed.size)
    rng = np.random.default_rng(0)
    pools, is_complete = zip(*(upload_pool(make_examples(), MAPS, 3, rng) for _ in range(20)), strict=True)
    assert not any(is_complete) and pools[0].noisy.nbytes == batches.MAX_POOL_BYTES
    assert {np.asarray(pool.noisy_targets)[0].item() for pool in pools} == {100, 101, 102, 103}


def test_augmentation_applies_only_given_symmetries():
    image, symmetries = np.arange(9.0).reshape(3, 3), ((1, 1, False), (-1, 1, True), (1, -1, False))
    apply_symmetries = jax.jit(batches._apply_random_symmetries, static_argnums=2)
    actual = np.asarray(apply_symmetries(jax.random.key(0), np.tile(image[..., None], (32, 1, 1, 1)), symmetries))
    expected = [(image.T if transposed else image)[::y_step, ::x_step] for y_step, x_step, transposed in symmetries]
    np.testing.assert_array_equal(np.unique(actual[..., 0], axis=0), np.unique(expected, axis=0))
