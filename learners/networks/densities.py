"""Conditional density estimators. Each is initialised close to a unit Gaussian, independent of its condition."""

import math
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flowjax import bijections, distributions

COMPONENT_COUNT = 4
COMPONENT_SCALE = 0.25
"""Scale of each component's own parameters relative to the shared ones, so the common trend is learned once."""
FLOW_LAYER_COUNT = 4


class Density(Protocol):
    """A conditional probability density."""

    def log_prob(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        """Return ln p(x | condition) of one row.

        Args:
            x: The modelled variable, (size,).
            condition: The conditioning variable, (conditions,).
        """


class DensityFactory(Protocol):
    """A class or function that builds the network of an ensemble member."""

    def __call__(self, key: jax.Array, size: int, conditions: int, width: int) -> Density:
        """Return the density as an Equinox module.

        Args:
            key: JAX random key for the initial weights.
            size: Dimension of the modelled variable.
            conditions: Dimension of the condition.
            width: Number of hidden units per layer.
        """


def compute_negative_log_likelihood(model: Density, x: jax.Array, condition: jax.Array) -> jax.Array:
    """Return −ln p(x | condition) of one row, in nats.

    Args:
        model: The density.
        x: The modelled variable, (size,).
        condition: The conditioning variable, (conditions,).
    """
    return -model.log_prob(x, condition)


def _build_embedding(key: jax.Array, conditions: int, width: int) -> eqx.nn.MLP:
    """Return an MLP from the condition to a few features. The bottleneck limits overfitting by the many outputs."""
    return eqx.nn.MLP(conditions, max(8, conditions + 2), width, 2, jax.nn.silu, key=key)


class MixtureDensity(eqx.Module):
    """A mixture of full-covariance Gaussians whose parameters are a network's outputs (Bishop 1994)."""

    embedding: eqx.nn.MLP
    head: eqx.nn.Linear
    """Outputs the shared parameters, followed by each component's offsets from them."""

    def __init__(self, key: jax.Array, size: int, conditions: int, width: int):
        """Initialise the embedding at random, and the head to constant outputs.

        Args:
            key: JAX random key for the initial weights.
            size: Dimension of the modelled variable.
            conditions: Dimension of the condition.
            width: Number of hidden units per layer.
        """
        embedding_key, head_key = jax.random.split(key)
        output_count = 1 + 2 * size + size * (size - 1) // 2
        self.embedding = _build_embedding(embedding_key, conditions, width)
        # Identical components would always receive identical gradients. Opposite offsets keep the mean at zero.
        offsets = 0.1 / COMPONENT_SCALE * jax.random.normal(head_key, (COMPONENT_COUNT // 2, size)) / math.sqrt(size)
        bias = (
            jnp.zeros((1 + COMPONENT_COUNT, output_count))
            .at[1:, 1 : 1 + size]
            .set(jnp.concatenate([offsets, -offsets]))
        )
        head = _zero_weights(eqx.nn.Linear(self.embedding.out_size, bias.size, key=head_key))
        self.head = eqx.tree_at(lambda layer: layer.bias, head, bias.ravel())

    def log_prob(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        """Return ln p(x | condition) of one row.

        Args:
            x: The modelled variable, (size,).
            condition: The conditioning variable, (conditions,).
        """
        size = len(x)
        shared, specific = jnp.split(self.head(self.embedding(condition)).reshape(1 + COMPONENT_COUNT, -1), [1])
        logit, mean, log_diagonal, lower = jnp.split(
            shared + COMPONENT_SCALE * specific, np.cumsum([1, size, size]), axis=1
        )
        # The precision's Cholesky factor is applied through constant 0/1 matrices, since scatter operations are slow on
        # a CPU. Like the baseline, it conditions each summary on the earlier ones, so its correction is additive.
        row, column = (np.eye(size, dtype=np.float32)[index] for index in np.tril_indices(size, -1))
        residual = x - mean
        whitened = (residual + (lower * (residual @ column.T)) @ row) * jnp.exp(log_diagonal)
        log_components = jax.nn.log_softmax(logit[:, 0]) + (log_diagonal - whitened**2 / 2).sum(1)
        return jax.nn.logsumexp(log_components) - size * math.log(2 * math.pi) / 2


def build_autoregressive_flow(key: jax.Array, size: int, conditions: int, width: int) -> Any:
    """Build a masked autoregressive flow (Papamakarios, Pavlakou & Murray 2017) that reverses the order per layer.

    Args:
        key: JAX random key for the initial weights.
        size: Dimension of the modelled variable.
        conditions: Dimension of the condition.
        width: Number of hidden units per layer.
    """
    embedding_key, layer_key = jax.random.split(key)
    embedding = _build_embedding(embedding_key, conditions, width)

    def build_layer(key: jax.Array) -> Any:
        bijection = bijections.MaskedAutoregressive(
            key,
            transformer=bijections.Affine(),
            dim=size,
            cond_dim=embedding.out_size,
            nn_width=max(width // 3, size),
            nn_depth=1,
            nn_activation=jax.nn.silu,
        )
        bijection = eqx.tree_at(lambda s: s.masked_autoregressive_mlp.layers[-1], bijection, replace_fn=_zero_weights)
        return bijections.Chain([bijection, bijections.Flip((size,))])

    flow = bijections.Invert(
        bijections.Scan(eqx.filter_vmap(build_layer)(jax.random.split(layer_key, FLOW_LAYER_COUNT)))
    )
    return distributions.Transformed(
        distributions.StandardNormal((size,)), bijections.EmbedCondition(flow, embedding, (conditions,))
    )


def _zero_weights(layer: eqx.nn.Linear) -> eqx.nn.Linear:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf) if eqx.is_inexact_array(leaf) else leaf, layer)
