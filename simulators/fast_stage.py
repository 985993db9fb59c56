"""The calls of a simulator's fast stage, which turns one slow result into many data vectors."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_FAST_SEED_STREAM = 0x66617374

type DrawRenderer = Callable[[Mapping[str, float], np.ndarray, np.random.Generator], np.ndarray]
"""A function from one draw's parameters, patch indices and random numbers to shear (patch, bin, component, y, x)."""


class FastDraw(NamedTuple):
    """One call of the fast stage."""

    index: int  # type: ignore[assignment]  # It hides `tuple.index`.
    """Distinct within a simulation. Draws that are added later have larger indices."""
    params: dict[str, float]
    """Every parameter: slow, fast, fixed and derived."""
    seed: int


def generate_fast_seed(seed: int, index: int) -> int:
    """Return the seed, below 2³¹, of draw `index` of a simulation with `seed`. It does not depend on the point."""
    return int(np.random.SeedSequence([seed, _FAST_SEED_STREAM, index]).generate_state(1)[0] >> 1)


def list_distinct_draws(values: np.ndarray) -> np.ndarray:
    """Return the (draw, name) values of a simulation's (realisation, name) `values`. One draw may give several rows."""
    return values[np.r_[True, (values[1:] != values[:-1]).any(axis=1)]]


def build_fast_draws(
    params: Mapping[str, float], seed: int, names: Sequence[str], values: np.ndarray, first_index: int = 0
) -> list[FastDraw]:
    """Return the draws of one simulation.

    Args:
        params: The simulation's parameters.
        seed: The simulation's seed.
        names: The parameters that differ between draws.
        values: Their values, (draw, name).
        first_index: The index of the first draw.
    """
    return [
        FastDraw(index, {**params, **dict(zip(names, row, strict=True))}, generate_fast_seed(seed, index))
        for index, row in enumerate(values.tolist(), first_index)
    ]
