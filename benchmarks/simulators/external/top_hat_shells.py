"""The external simulator of `external_sky.py`: independent lognormal top-hat shells, in place of an N-body code."""

import numpy as np

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.models.shells.lognormal import sample_random_shells
from lensloop.simulators.numerics.sphere import Rings

Z_EDGES = np.expm1(np.linspace(0, np.log(3.6), 25))


def simulate(params, seed):
    line_of_sight, rings = LineOfSight(params, Z_EDGES, np.ones((1, 25))), Rings.from_cap(int(params["nside"]))
    windows = (np.digitize(line_of_sight.z, Z_EDGES) - 1 == np.arange(24)[:, None]).astype(float)
    windows /= (windows @ line_of_sight.widths)[:, None]
    spectra = line_of_sight.compute_limber_spectra(windows**2, rings.lmax)(np.arange(rings.lmax + 1))
    shells = sample_random_shells(rings, spectra, 0 * spectra[1:], 1.0, np.random.default_rng(seed))
    return {"delta": (delta for _, delta in shells), "z_edges": Z_EDGES}
