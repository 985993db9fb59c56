"""Chain files in each sampler's format, of one Gaussian posterior in Ωm, σ8 and h."""

import numpy as np
import pytest
from scipy import signal, special

import lensloop

MEAN, STD = np.array([0.3, 0.8, 0.7]), np.array([0.02, 0.03, 0.01])
SECTION = "cosmological_parameters--"
NAMES = ["Omega_m", "sigma_8", "h"]


def matches_posterior(result):
    mean, std = (np.array(result.report[key]) for key in ("mean", "std"))
    return np.allclose((mean - MEAN) / STD, 0, atol=0.15) and np.allclose(std, STD, rtol=0.08)


def read_error(source, params=NAMES):
    with pytest.raises(lensloop.BAD_INPUT) as caught:
        lensloop.read_samples(source, params)
    return str(caught.value)


def sample_markov(step_count, seed, offset=0.0, autocorrelation=0.7):
    """Return points, (step, 3), and their log posterior. The initial `offset`, in σ, decays within 5% of the steps."""
    noise = np.random.default_rng(seed).standard_normal((step_count, 3))
    whitened = signal.lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=0)
    whitened += offset * np.exp(-np.arange(step_count) / (step_count / 100))[:, None]
    return MEAN + STD * whitened, -np.square(whitened).sum(1) / 2


def sample_nested(count=4000, live_count=200):
    """Return points in order of likelihood from a spherical prior of radius 20σ, log likelihoods and log weights."""
    log_volume = -np.arange(count) / live_count
    radius, noise = 20 * np.exp(log_volume / 3), np.random.default_rng(0).standard_normal((count, 3))
    points = MEAN + STD * noise * (radius / np.linalg.norm(noise, axis=1))[:, None]
    log_weights = log_volume - radius**2 / 2
    return points, -(radius**2) / 2, log_weights - special.logsumexp(log_weights)


def _save_columns(path, columns, header="", footer="", **options):
    np.savetxt(path, np.column_stack(columns), header=header, footer=footer, comments="#", **options)
    return path


def _sample_metropolis(seed, offset):
    points, log_density = sample_markov(2000, seed, offset)
    return np.random.default_rng(seed).geometric(0.5, len(log_density)), -log_density, points


def write_getdist(directory, offset=8.0, name="run"):
    for number in (1, 2):
        weights, minus_log_posterior, points = _sample_metropolis(number, offset)
        _save_columns(
            directory / f"{name}_{number}.txt", [weights, minus_log_posterior, points * [1, 1, 100]], fmt="%15.7E"
        )
    (directory / f"{name}.paramnames").write_text("omegam\t\\Omega_m\nsigma8\t\\sigma_8\nH0*\tH_0\n")
    return directory / name


def write_cobaya(directory, offset=8.0, temperature=1):
    for number in (1, 2):
        weights, minus_log_posterior, points = _sample_metropolis(number, offset)
        points = (MEAN + (points - MEAN) * np.sqrt(temperature)) * [1, 1, 100]
        header = "  weight  minuslogpost  omegam  sigma8  H0  chi2"
        _save_columns(
            directory / f"run.{number}.txt",
            [weights, minus_log_posterior, points, 2 * minus_log_posterior],
            header,
            fmt="%15.8g",
        )
    params = "".join(f"  {name}:\n    prior: {{min: 0, max: 100}}\n" for name in ("omegam", "sigma8", "H0"))
    code = f"likelihood:\n  mine: !!python/object/apply:os.mkdir ['{directory}/ran']\n"
    (directory / "run.updated.yaml").write_text(
        f"{code}params:\n{params}sampler:\n  mcmc:\n    temperature: {temperature}\n"
    )
    return directory / "run"


def write_montepython(directory, offset=8.0):
    """Write 100 Ωm h² as `omega_m`, and no Ωm. The derived σ8 is listed first, and written last."""
    for number in (1, 2):
        weights, minus_log_posterior, points = _sample_metropolis(number, offset)
        omega_m, sigma_8, h = points.T
        columns = [weights, minus_log_posterior, 100 * omega_m * h**2, h, sigma_8]
        _save_columns(directory / f"2026-01-01_9000__{number}.txt", columns, fmt="%.4g  %.6g\t%.6e\t%.6e\t%.6e\t")
    (directory / "2026-01-01_9000_.paramnames").write_text(
        "omega_m \t 10^{-2}\\omega_{m } \nh \t h \nsigma8 \t \\sigma8 \n"
    )
    (directory / "log.param").write_text(
        "data.parameters['sigma8'] = [0, None, None, 0, 1, 'derived']\n"
        "data.parameters['omega_m'] = [14.7, None, None, 1.0, 0.01, 'cosmo']\n"
        "#data.parameters['w0_fld'] = [-1, None, None, 0.1, 1, 'cosmo']\n"
        "data.parameters['n_s'] = [0.96, None, None, 0, 1, 'cosmo']\n"
        "data.parameters['h'] = [0.7, 0.4, 1.0, 0.01, 1, 'cosmo', 'gaussian', 0.7, 0.1]\n"
    )
    return directory


def write_cosmosis(directory, sampler, points, outputs, settings="", footer=""):
    names = [f"{SECTION}omega_m", f"{SECTION}h0", f"{SECTION}sigma_8".upper(), *(name for name, _ in outputs)]
    header = "\t".join(names) + f"\nsampler={sampler}\nn_varied=2{settings}\n# [runtime]\n# sampler = test"
    columns = [points[:, [0, 2, 1]], *(column for _, column in outputs)]
    return _save_columns(directory / "chain.txt", columns, header, footer, fmt="%s", delimiter="\t")


def write_emcee(directory, offset=8.0):
    walkers = [sample_markov(400, seed, offset) for seed in range(16)]
    points, log_density = (np.stack(part, 1) for part in zip(*walkers, strict=True))
    outputs = [("prior", 0 * log_density.ravel()), ("post", log_density.ravel())]
    return write_cosmosis(directory, "emcee", points.reshape(-1, 3), outputs, "\nwalkers=16")


def write_multinest(directory, sampler="multinest"):
    """Write an earlier, unfinished dump before the result, as older versions of CosmoSIS did."""
    points, log_density, log_weights = sample_nested()
    rows = np.r_[:1000, : len(log_density)]
    weights = np.r_[np.full(1000, 1e-3), np.exp(log_weights)]
    outputs = [("prior", 0 * rows), ("like", log_density[rows]), ("post", log_density[rows]), ("weight", weights)]
    return write_cosmosis(directory, sampler, points[rows], outputs, footer=f"nsample={len(log_density)}\nlog_z=-3.2")


def write_polychord(directory):
    return write_multinest(directory, "polychord")


def write_nautilus(directory):
    points, log_density, log_weights = sample_nested()
    outputs = [("log_weight", log_weights - 2000), ("prior", 0 * log_density), ("post", log_density)]
    return write_cosmosis(directory, "nautilus", points, outputs, footer=f"nsample={len(log_density)}")


def write_importance(directory):
    """Write a reweighted Nautilus chain of a wider likelihood: two columns are named `log_weight`."""
    points, log_density, log_weights = sample_nested()
    old = [("log_weight", log_weights - log_density / 2), ("prior", 0 * log_density), ("old_post", log_density / 2)]
    return write_cosmosis(
        directory, "importance", points, [*old, ("log_weight", log_density / 2), ("post", log_density)]
    )
