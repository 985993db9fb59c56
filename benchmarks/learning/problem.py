"""A cosmic-shear problem with an exact likelihood, built from pyccl's spectra.

The data are tomographic band powers. With ν modes in a band, ν times the band's matrix is Wishart around signal plus
noise (Hamimeche & Lewis 2008), so the posterior is known. The prior is uniform in (Ωm, σ8) inside 0.1 < Ωm < 0.8 and
0.45 < S8 < 1.05. With `nuisance`, an alignment amplitude a_ia in (-3, 3) and a shear bias m of width 0.02 per bin join.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.polynomial import chebyshev
from scipy import linalg, stats

CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "lensloop-benchmarks"
OMEGA_M, S_8, BIAS_WIDTH = (0.1, 0.8), (0.45, 1.05), 0.02
NODE_COUNT = 8
# name: (mean redshift of each bin, galaxies per arcmin² in a bin, sky fraction, bands)
SURVEYS = {
    "narrow": ((0.7,), 5.0, 0.004, 10),
    "wide": ((0.35, 0.55, 0.75, 0.95), 1.5, 0.1, 8),
    "deep": ((0.4, 0.7, 1.0, 1.3, 1.7), 6.0, 0.35, 10),
}


def compute_row_s_8(theta):
    """S8 of rows that start (Ωm, σ8)."""
    return theta[..., 1] * (theta[..., 0] / 0.3) ** 0.5


def _scale_logarithm(values, limits):
    return 2 * np.log(values / limits[0]) / np.log(limits[1] / limits[0]) - 1


def _compute_spectra(omega_m, s_8, redshifts, ell):
    """Lensing, lensing-alignment and alignment spectra at a_ia = 1: (term, band, bin, bin)."""
    import pyccl

    cosmology = pyccl.Cosmology(
        Omega_c=omega_m - 0.044,
        Omega_b=0.044,
        h=0.7,
        n_s=0.96,
        sigma8=s_8 * (0.3 / omega_m) ** 0.5,
        transfer_function="eisenstein_hu",
    )
    z = np.linspace(0.01, 3, 200)
    counts = [(z, z * stats.norm.pdf(z, mean, 0.1 * (1 + mean))) for mean in redshifts]
    shear = [pyccl.WeakLensingTracer(cosmology, dndz=n) for n in counts]
    aligned = [pyccl.WeakLensingTracer(cosmology, dndz=n, has_shear=False, ia_bias=(z, z**0)) for n in counts]

    def compute_cross_spectra(left, right):
        return np.array([[pyccl.angular_cl(cosmology, a, b, ell) for b in right] for a in left]).transpose(2, 0, 1)

    mixed = compute_cross_spectra(shear, aligned)
    return np.array([compute_cross_spectra(shear, shear), mixed + mixed.mT, compute_cross_spectra(aligned, aligned)])


class Problem:
    def __init__(self, survey, nuisance=False):
        redshifts, density, sky_fraction, bands = SURVEYS[survey]
        edges = np.geomspace(60, 2000, bands + 1)
        self.bins, self.modes = len(redshifts), sky_fraction * np.diff(edges**2)
        self.noise = 0.27**2 / (density * (10800 / np.pi) ** 2) * np.eye(self.bins)
        self.names = ["omega_m", "sigma_8"] + nuisance * ["a_ia", *(f"m{i + 1}" for i in range(self.bins))]
        nodes, table = chebyshev.chebpts1(NODE_COUNT), CACHE_DIRECTORY / f"{survey}.npy"
        if not table.exists():
            omega_m, s_8 = (low * (high / low) ** ((nodes + 1) / 2) for low, high in (OMEGA_M, S_8))
            ell = np.sqrt(edges[1:] * edges[:-1])
            CACHE_DIRECTORY.mkdir(exist_ok=True)
            np.save(table, [[_compute_spectra(a, b, redshifts, ell) for b in s_8] for a in omega_m])
        inverse = np.linalg.inv(chebyshev.chebvander(nodes, NODE_COUNT - 1))
        self.series = np.einsum("ai,bj,ij...->ab...", inverse, inverse, np.load(table))

    def compute_expected_spectra(self, theta):
        """Signal plus noise: (point, band, bin, bin)."""
        basis = chebyshev.chebvander2d(
            _scale_logarithm(theta[:, 0], OMEGA_M), _scale_logarithm(compute_row_s_8(theta), S_8), [NODE_COUNT - 1] * 2
        )
        terms = np.tensordot(basis, self.series.reshape(NODE_COUNT**2, *self.series.shape[2:]), 1)
        if len(self.names) == 2:
            return terms[:, 0] + self.noise
        signal = np.einsum("nt,nt...->n...", theta[:, 2:3] ** np.arange(3), terms)
        return np.einsum("nbij,ni,nj->nbij", signal, 1 + theta[:, 3:], 1 + theta[:, 3:]) + self.noise

    def compute_approximate_covariance(self):
        """The data's Gaussian covariance as a forecast has it: at Ωm = 0.3 and σ8 = 0.8, with 20% too much noise."""
        fiducial = np.array([[0.3, 0.8] + [0] * (len(self.names) - 2)])
        spectra, lower = self.compute_expected_spectra(fiducial)[0] + 0.2 * self.noise, np.tril_indices(self.bins)
        products = np.einsum("nac,nbd->nabcd", spectra, spectra)
        products = (products + products.swapaxes(3, 4))[:, *lower][..., *lower]
        return linalg.block_diag(*(products / self.modes[:, None, None]))

    def simulate(self, params, seed):
        """The lower triangle of each band's matrix, band after band."""
        rng, lower = np.random.default_rng(seed), np.tril_indices(self.bins)
        bands = self.compute_expected_spectra(np.array([[params[name] for name in self.names]]))[0]
        draws = [stats.wishart.rvs(n, c / n, random_state=rng) for n, c in zip(self.modes, bands, strict=True)]
        return np.concatenate([np.atleast_2d(draw)[lower] for draw in draws])

    def observation(self, case):
        """The true parameters and the data of a numbered case."""
        rng = np.random.default_rng([7, case])
        omega_m, s_8 = rng.uniform([0.2, 0.65], [0.45, 0.9])
        values = [omega_m, s_8 * (0.3 / omega_m) ** 0.5, rng.uniform(-1, 1), *rng.normal(0, BIAS_WIDTH, self.bins)]
        truth = dict(zip(self.names, values, strict=False))
        return truth, self.simulate(truth, rng)

    def log_posterior(self, theta, observed):
        matrices, (row, column) = np.empty((len(self.modes), self.bins, self.bins)), np.tril_indices(self.bins)
        matrices[:, row, column] = matrices[:, column, row] = observed.reshape(len(matrices), -1)
        allowed = (OMEGA_M[0] < theta[:, 0]) & (theta[:, 0] < OMEGA_M[1]) & np.all(abs(theta[:, 2:3]) < 3, axis=1)
        allowed[allowed] = abs(_scale_logarithm(abs(compute_row_s_8(theta[allowed])), S_8)) < 1
        model = self.compute_expected_spectra(theta[allowed])
        deviance = np.linalg.slogdet(model).logabsdet + np.linalg.trace(np.linalg.solve(model, matrices))
        result = np.full(len(theta), -np.inf)
        result[allowed] = -(deviance @ self.modes + np.sum((theta[allowed, 3:] / BIAS_WIDTH) ** 2, axis=1)) / 2
        return result


def load_module(path):
    """Import a Python file that an argument names."""
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_problem(name, nuisance=False):
    """One of SURVEYS, or `FILE.py:ARGUMENT` for the class `Problem` of another file, which has the same prior."""
    path, _, argument = name.rpartition(":")
    return (load_module(path).Problem if path else Problem)(argument, nuisance)
