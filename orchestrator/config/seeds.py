"""Derive the seeds of rows, the matched seed and the mock observation's seed from the config's seed."""

import numpy as np

_PRIME = 2**31 - 1


def generate_row_seeds(seed: int, count: int, existing_seeds: np.ndarray) -> np.ndarray:
    """Return distinct seeds for the next rows, shape (count,), none of which is in `existing_seeds`.

    Args:
        seed: The config's seed.
        count: Number of new rows.
        existing_seeds: Seeds of all earlier rows, shape (row,).
    """
    candidates = _permute_counter(seed, len(existing_seeds) + 1 + np.arange(count + len(existing_seeds)))
    return candidates[~np.isin(candidates, existing_seeds)][:count]


def generate_mock_seed(seed: int) -> int:
    """Return the seed of the mock observation, which `generate_row_seeds` never returns.

    Args:
        seed: The config's seed.
    """
    return int(_permute_counter(seed, np.zeros(1, np.int64))[0])


def generate_matched_seed(seed: int) -> int:
    """Return the seed that several of a run's points may share. It is neither a row's own seed nor the mock's.

    Args:
        seed: The config's seed.
    """
    return int(_permute_counter(seed, np.full(1, _PRIME - 1))[0])


def _permute_counter(seed: int, counter: np.ndarray) -> np.ndarray:
    """Apply an affine map modulo a prime: it is a bijection, and spreads consecutive counters far apart."""
    slope, offset = np.random.SeedSequence(seed).generate_state(2).astype(np.int64) % (_PRIME - 1) + 1
    return (slope * counter + offset) % _PRIME
