"""KiDS-1000 from commands alone, against the exact posterior of the same simulator.

    python benchmarks/surveys/kids1000.py bandpowers.fits PLANCK_CHAIN_ROOT OUTPUT_DIRECTORY [--draws 6000]

The simulator's noise is Gaussian, so its likelihood is known. The exact chain is an importance sample of that
likelihood. Its proposal is a Student-t fit to the learned posterior, and is refitted to the first half of the draws.
The weights correct for the proposal, and the effective sample size shows how well they can.
"""

import argparse
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import special, stats

import lensloop
from lensloop.learners.numerics.resampling import compute_effective_sample_size
from lensloop.learners.priors.density import compute_log_density

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "configs" / "kids1000"


def run_command(*arguments):
    command = [Path(sys.executable).with_name("lensloop"), *map(str, arguments)]
    print("$ lensloop", *command[1:], flush=True)
    subprocess.run(command, check=True)


def sample_exact_posterior(run, simulator_path, draw_count):
    """Return values of the reported parameters, (draw, parameter), and their weights."""
    simulator, posterior, observed = runpy.run_path(str(simulator_path)), run.posterior, run.observed
    space, whitening = posterior.space, np.linalg.inv(simulator["NOISE_FACTOR"])
    low, high = np.array([space.ranges[name] for name in space.names]).T
    probits = special.ndtri(((posterior.sample(8000)[:, : len(low)] - low) / (high - low)).clip(1e-9, 1 - 1e-9))
    weights, stages = np.ones(len(probits)), []
    for seed in range(2):
        mean, covariance = np.average(probits, 0, weights), np.cov(probits.T, aweights=weights)
        proposal = stats.multivariate_t(mean, covariance, df=10, seed=seed)
        probits = proposal.rvs(draw_count // 2)
        theta = low + (high - low) * special.ndtr(probits)
        models = np.array([simulator["compute_band_powers"](space.get_parameter_values(row)) for row in theta])
        log_weights = compute_log_density(space, space.names, theta) - np.sum(probits**2, 1) / 2
        log_weights -= np.sum(((models - observed) @ whitening.T) ** 2, 1) / 2 + proposal.logpdf(probits)
        weights = special.softmax(log_weights)
        stages.append((space.append_derived(theta), weights * compute_effective_sample_size(weights)))
    return tuple(map(np.concatenate, zip(*stages, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bandpowers", type=Path)
    parser.add_argument("planck")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--draws", type=int, default=6000)
    options = parser.parse_args()
    directory = shutil.copytree(EXAMPLE_DIRECTORY, options.output_directory / "project", dirs_exist_ok=True)
    shutil.copyfile(options.bandpowers, directory / "bandpowers.fits")
    store, params = options.output_directory / "kids.zarr", ["--params", "omega_m", "s_8"]
    run_command("run", directory / "run.toml", "--store", store, "--resume", "--workers", 1)
    run_command("constraints", store, *params)
    run_command("export", store, "--plot", store.with_suffix(".png"), *params, "--overlay", options.planck)
    run_command("tension", store, options.planck, *params)

    run, chain_path = lensloop.open(store), options.output_directory / "exact.txt"
    posterior = run.posterior
    if not chain_path.exists():
        values, weights = sample_exact_posterior(run, directory / "simulator.py", options.draws)
        np.savetxt(chain_path, np.c_[weights, values], header=" ".join(["weight", *posterior.names]))
    table = np.loadtxt(chain_path)
    weights, values = table[:, 0], table[:, 1:]
    means, stds = np.average(values, 0, weights), np.sqrt(np.diag(np.cov(values.T, aweights=weights)))
    print(f"The exact chain has {compute_effective_sample_size(weights):.0f} effective samples.")
    errors = run.check()["errors"]
    print("parameter          learned              exact   shift/σ  width ratio  stated error/σ")
    for name, mean, std in zip(posterior.names, means, stds, strict=True):
        print(
            f"{name:9} {posterior.mean[name]:8.4f} ± {posterior.std[name]:.4f} {mean:9.4f} ± {std:.4f} "
            f"{(posterior.mean[name] - mean) / std:9.2f} {posterior.std[name] / std:12.2f} {errors[name]:15.2f}"
        )


if __name__ == "__main__":
    main()
