"""A toy to replace with your own simulator: band powers of a power law, with their sampling noise."""

import numpy as np

MULTIPOLES = np.geomspace(100, 2000, 12)
MODES = 0.5 * MULTIPOLES


def simulate(params: dict[str, float], seed: int) -> np.ndarray:
    """Return one data vector, or several rows for several noise realisations. Draw all randomness from `seed`."""
    rng = np.random.default_rng(seed)
    power = params["s_8"] ** 2.5 * (MULTIPOLES / 500) ** (params["omega_m"] - 1.5)
    return (power + params["noise"]) * rng.chisquare(MODES) / MODES
