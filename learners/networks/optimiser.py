"""The optimiser of every network: Adam with gradient clipping and decoupled weight decay, on a flat weight vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

_ADAM = optax.scale_by_adam(b2=0.99)


class OptimiserState(NamedTuple):
    """The weights and Adam's moment estimates."""

    weights: Any
    """(weight,), float32."""
    moments: optax.ScaleByAdamState


def initialise_optimiser(weights: np.ndarray) -> OptimiserState:
    """Return the state before the first update.

    Args:
        weights: Initial weights, (weight,), float32.
    """
    # NumPy zeros avoid the compilation that `_ADAM.init` would trigger for each weight count.
    zeros = np.zeros_like(weights)
    return OptimiserState(weights, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros))


def apply_adam_update(
    state: OptimiserState,
    gradient: jax.Array,
    learning_rate: float | jax.Array,
    weight_decay: float,
    clip_gradient: Callable[[jax.Array], jax.Array],
) -> OptimiserState:
    """Return the state after one AdamW update (Loshchilov & Hutter 2019). Traceable by JAX.

    Args:
        state: The current weights and moments.
        gradient: Gradient of the loss, (weight,). Non-finite entries are replaced by 0.
        learning_rate: Step size of this update.
        weight_decay: Decay coefficient, which is multiplied by `learning_rate`.
        clip_gradient: Limits the norm of a finite gradient.
    """
    clipped = clip_gradient(jnp.nan_to_num(gradient, posinf=0, neginf=0))
    update, moments = _ADAM.update(clipped, state.moments)
    return OptimiserState(state.weights - learning_rate * (update + weight_decay * state.weights), moments)
