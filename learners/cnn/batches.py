"""Training batches of the map network. Maps are copied to the device once, and batches and noise are drawn there.

On the device a map is (tile, y, x, bin). A flat patch is one tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lensloop.learners.cnn.inputs import Maps

MAX_POOL_BYTES = 2**30
"""Limit on the noiseless maps on the device, and on the noisy ones. A larger set is copied in random parts."""
MAX_NOISE_BYTES, MAX_NOISE_COUNT = 2**27, 1024
NOISE_TERM_COUNT = 4
"""Number of maps of the noise basis that are summed in one example."""
MIN_POOL_SIZE = 32


class TrainingExamples(NamedTuple):
    """One fold's training simulations, on the host. Each sequence has one item per simulation."""

    clean: Sequence[np.ndarray]
    """(patch, bin, y, x)."""
    clean_targets: np.ndarray
    """(simulation, parameter)."""
    noisy: Sequence[np.ndarray]
    """(realisation, bin, y, x)."""
    noisy_targets: Sequence[np.ndarray]
    """(realisation, parameter). They differ from `clean_targets` in the fast parameters."""
    summary_estimates: Sequence[np.ndarray]
    """The other summaries' estimates of `noisy_targets`, (realisation, parameter)."""


class MapPool(NamedTuple):
    """`TrainingExamples` on the device, with equal counts per simulation, padded so that shapes seldom change."""

    clean: jax.Array
    clean_targets: jax.Array
    noisy: jax.Array
    noisy_targets: jax.Array
    summary_estimates: jax.Array
    simulation_count: jax.Array
    target_mean: jax.Array


class Batch(NamedTuple):
    """Noiseless patches with new noise, followed by stored realisations, for which the other summaries are known."""

    maps: jax.Array
    """(example, y, x, bin)."""
    targets: jax.Array
    """(example, parameter)."""
    summary_estimates: jax.Array
    """(stored example, parameter)."""


class BatchLayout(NamedTuple):
    """What a compiled training step holds constant."""

    fresh_count: int
    stored_count: int
    tile_count: int
    """Tiles in one example."""
    symmetries: tuple[tuple[int, int, bool], ...]


def _split_tiles(values: np.ndarray, maps: Maps) -> np.ndarray:
    """Convert `values` (map, bin, y, x) to (map, tile, y, x, bin)."""
    tile_height = values.shape[-1] if maps.example_tile_count else values.shape[-2]
    return np.moveaxis(values.reshape(*values.shape[:2], -1, tile_height, values.shape[-1]), 1, -1)


def upload_noise_basis(maps: Maps, rng: np.random.Generator) -> jax.Array:
    """Return independent noise maps on the device, (term, map, tile, y, x, bin).

    A sum of them with coefficients of unit norm has the covariance of the noise, whatever the mask and the geometry.

    Args:
        maps: Provides the noise model.
        rng: Source of the noise.
    """
    count = min(MAX_NOISE_COUNT, MAX_NOISE_BYTES // (2 * maps.observed.size))
    terms = [maps.noise(max(count // NOISE_TERM_COUNT, 2), rng) for _ in range(NOISE_TERM_COUNT)]
    return jax.device_put(np.array([_split_tiles(term, maps) for term in terms], np.float16))


def upload_pool(
    examples: TrainingExamples, maps: Maps, max_simulation_count: int, rng: np.random.Generator
) -> tuple[MapPool, bool]:
    """Copy a fold's maps to the device, or a random part of each simulation's if they exceed `MAX_POOL_BYTES`.

    Args:
        examples: The fold's training simulations.
        maps: Provides the geometry.
        max_simulation_count: The largest count of any fold, so that all folds share one compilation.
        rng: Selects the part.

    Returns:
        The pool, and whether it holds every map.
    """
    size = max(MIN_POOL_SIZE, 1 << (max_simulation_count - 1).bit_length())
    max_count = max(MAX_POOL_BYTES // (2 * size * maps.observed.size), 1)

    def select_indices(groups: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = min(max(map(len, groups)), max_count)
        return [np.resize(rng.permutation(len(group)), count) for group in groups]

    def stack_groups(groups: Sequence[np.ndarray], indices: list[np.ndarray], dtype: type) -> np.ndarray:
        stacked: np.ndarray = np.zeros((size, len(indices[0]), *groups[0].shape[1:]), dtype)
        for out, group, selection in zip(stacked, groups, indices, strict=False):
            out[:] = group[selection]
        return stacked

    clean, noisy = ([_split_tiles(values, maps) for values in groups] for groups in (examples.clean, examples.noisy))
    clean_indices, noisy_indices = select_indices(clean), select_indices(noisy)
    arrays = (
        stack_groups(clean, clean_indices, np.float16),
        np.resize(examples.clean_targets, (size, examples.clean_targets.shape[1])).astype(np.float32),
        stack_groups(noisy, noisy_indices, np.float16),
        stack_groups(examples.noisy_targets, noisy_indices, np.float32),
        stack_groups(examples.summary_estimates, noisy_indices, np.float32),
        np.int32(len(clean)),
        examples.clean_targets.mean(axis=0).astype(np.float32),
    )
    return MapPool(*jax.device_put(arrays)), max(map(len, clean + noisy)) <= max_count


def sample_batch(key: jax.Array, pool: MapPool, noise_basis: jax.Array, layout: BatchLayout) -> Batch:
    """Draw one batch. Traceable by JAX.

    Args:
        key: JAX random key.
        pool: The fold's maps.
        noise_basis: The result of `upload_noise_basis`.
        layout: The sizes of the batch, and the symmetries of the mask.
    """
    keys, size = iter(jax.random.split(key, 7)), layout.fresh_count + layout.stored_count
    # Without replacement, the parameters' distribution varies less from batch to batch.
    is_padding = jnp.arange(len(pool.clean)) >= pool.simulation_count
    order = jnp.argsort(jax.random.uniform(next(keys), is_padding.shape) + 2 * is_padding)
    fresh, stored = jnp.split(order[jnp.arange(size) % pool.simulation_count], [layout.fresh_count])
    # All examples have the same tiles, so that centring the batch removes the effect of their mask and depth.
    tiles = jax.random.permutation(next(keys), pool.clean.shape[2])[: layout.tile_count]
    patches = jax.random.randint(next(keys), fresh.shape, 0, pool.clean.shape[1])
    realisations = jax.random.randint(next(keys), stored.shape, 0, pool.noisy.shape[1])

    def gather_tiles(values: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        return values[first[..., None], second[..., None], tiles].astype(jnp.float32)

    terms = jax.random.randint(next(keys), (NOISE_TERM_COUNT, layout.fresh_count), 0, noise_basis.shape[1])
    coefficients = jax.random.normal(next(keys), terms.shape)
    coefficients /= jnp.linalg.norm(coefficients, axis=0)
    noise = gather_tiles(noise_basis, jnp.arange(NOISE_TERM_COUNT)[:, None], terms)
    noise = jnp.sum(coefficients[..., None, None, None, None] * noise, axis=0)
    maps = jnp.concatenate(
        [gather_tiles(pool.clean, fresh, patches) + noise, gather_tiles(pool.noisy, stored, realisations)]
    )
    maps = _apply_random_symmetries(next(keys), maps.reshape(size, -1, *maps.shape[-2:]), layout.symmetries)
    targets = jnp.concatenate([pool.clean_targets[fresh], pool.noisy_targets[stored, realisations]])
    # The network centres its features on the batch's mean, so the targets must lose that mean's fluctuation too.
    offset = pool.target_mean - targets.mean(axis=0)
    return Batch(maps, targets + offset, pool.summary_estimates[stored, realisations] + offset)


def _apply_random_symmetries(key: jax.Array, maps: jax.Array, symmetries: Sequence[tuple[int, int, bool]]) -> jax.Array:
    choices = jax.random.randint(key, (len(maps), 1, 1, 1), 0, len(symmetries))
    y_steps, x_steps, is_transposed = np.transpose(symmetries)
    if is_transposed.any():
        maps = jnp.where(jnp.asarray(is_transposed > 0)[choices], maps.swapaxes(1, 2), maps)
    for axis, steps in ((1, y_steps), (2, x_steps)):
        if steps.min() < 0:
            maps = jnp.where(jnp.asarray(steps < 0)[choices], jnp.flip(maps, axis), maps)
    return maps
