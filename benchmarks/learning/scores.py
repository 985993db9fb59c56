"""Exact posteriors of the lensing problems, and the distance to them."""

import hashlib

import numpy as np
from problem import BIAS_WIDTH, CACHE_DIRECTORY, OMEGA_M, S_8, compute_row_s_8
from scipy import special, stats

LEVELS = np.array([0.01, *np.arange(1, 10) / 10, 0.99])


def sample_exact_posterior(problem, observed, count=100_000):
    """Draws from the exact posterior by tempered, adaptive importance sampling: (count, parameter)."""
    cached = CACHE_DIRECTORY / f"{hashlib.sha1(observed.tobytes() + bytes(len(problem.names))).hexdigest()}.npy"
    if cached.exists():
        return np.load(cached)
    rng, size = np.random.default_rng(0), len(problem.names)

    def draw_proposals(mean, covariance, draw_count):
        # In these coordinates the prior is a unit Gaussian.
        proposal = stats.multivariate_t(mean, covariance, df=5)
        z = proposal.rvs(draw_count, rng)
        u = special.ndtr(z)
        omega_m = (OMEGA_M[0] ** 0.5 + u[:, 0] * (OMEGA_M[1] ** 0.5 - OMEGA_M[0] ** 0.5)) ** 2
        sigma_8 = (S_8[0] + u[:, 1] * (S_8[1] - S_8[0])) * (0.3 / omega_m) ** 0.5
        theta = np.column_stack([omega_m, sigma_8, 6 * u[:, 2:3] - 3, BIAS_WIDTH * z[:, 3:]])
        # log_posterior already holds the shear biases' prior.
        log_weight = problem.log_posterior(theta, observed) - np.sum(z[:, :3] ** 2, axis=1) / 2 - proposal.logpdf(z)
        return z, theta, log_weight

    mean, covariance = np.zeros(size), np.eye(size)
    for _ in range(10):
        z, _, log_weight = draw_proposals(mean, covariance, 1000 * size)
        tempered = (special.softmax(log_weight * 0.6**k) for k in range(60))
        weight = next(w for w in tempered if 1 / np.sum(w**2) > 50 * size)
        mean, covariance = weight @ z, np.cov(z.T, aweights=weight)
    _, theta, log_weight = draw_proposals(mean, 1.5 * covariance, count * (1 if size == 2 else 5))
    samples = rng.choice(theta, count, p=special.softmax(log_weight))
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    np.save(cached, samples)
    return samples


def compute_total_variation(samples, exact):
    """Total variation in (Ωm, S8) over 144 cells cut at the exact quantiles; 40,000 exact draws score about 0.03."""
    fractions = np.diff([0, *LEVELS, 1])
    cuts = np.quantile(exact[:, 0], LEVELS)
    slabs, exact_slabs = np.digitize(samples[:, 0], cuts), np.digitize(exact[:, 0], cuts)
    total = 0.0
    for slab, expected in enumerate(fractions):
        edges = [-np.inf, *np.quantile(compute_row_s_8(exact[exact_slabs == slab]), LEVELS), np.inf]
        observed_fractions = np.histogram(compute_row_s_8(samples[slabs == slab]), edges)[0] / len(samples)
        total += abs(observed_fractions - expected * fractions).sum() / 2
    return float(total)


def score_posterior(problem, observed, samples):
    """The total variation; and of S8, the width and the offset of the mean, in units of the exact σ."""
    exact = sample_exact_posterior(problem, observed)
    return {
        "distance": compute_total_variation(samples, exact),
        "width": float(compute_row_s_8(samples).std() / compute_row_s_8(exact).std()),
        "pull": float((compute_row_s_8(samples).mean() - compute_row_s_8(exact).mean()) / compute_row_s_8(exact).std()),
    }
