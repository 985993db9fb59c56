"""Tension, Gaussian statistics and covariant components on public chains.

    python benchmarks/interpret/real.py GETDIST_DIRECTORY [--seeds 10] [--chains CHAIN ...]

The directory has tensiometer's test chains: DES, Planck18TTTEEE, Planck18TTTEEE_DES and prior. S8 is printed for each
of the other chains.
"""

import argparse
from pathlib import Path

import numpy as np

import lensloop

TENSION_PARAMETERS = ["omegabh2", "omegach2", "theta", "tau", "logA", "ns"]
PCA_PARAMETERS = ["omegam", "omegab", "sigma8", "ns", "H0"]


def report_shifts(directory, seeds):
    pair = directory / "Planck18TTTEEE", directory / "DES"
    print(lensloop.tension(*pair, ["omegam", "sigma8"]).lines()[0])
    others = {"prior": directory / "prior", "joint": directory / "Planck18TTTEEE_DES"}
    results = [lensloop.tension(*pair, TENSION_PARAMETERS, seed=seed, **others) for seed in range(seeds)]
    print(*(result.lines()[0] for result in results), sep="\n")
    sigmas = np.array([result.sigma for result in results])
    inside = sum(result.sigma_low <= sigmas.mean() <= result.sigma_high for result in results)
    print(f"Mean {sigmas.mean():.3f}σ, scatter {sigmas.std(ddof=1):.3f}σ; {inside} of {seeds} intervals hold the mean")
    print("Q_DM", results[0].q_dm, "Q_UDM", results[0].q_udm[0])
    des = lensloop.read_samples(directory / "DES", TENSION_PARAMETERS)
    halves = np.array_split(np.column_stack([des.values, des.weights]), 2)
    print(
        "Halves of DES:",
        lensloop.tension(*(dict(zip([*TENSION_PARAMETERS, "weight"], h.T, strict=True)) for h in halves)).lines()[0],
    )


def report_components(directory):
    result = lensloop.components(directory / "DES", directory / "prior", PCA_PARAMETERS)
    print("Eigenvalues", result.linear.eigenvalues.round(2), result.lines()[0], sep="\n")
    chains = [lensloop.read_samples(directory / root, PCA_PARAMETERS) for root in ("DES", "prior")]
    rng = np.random.default_rng(0)

    def compute_eigenvalues(matrix, linear):
        mapped = (dict(zip("abcde", (c.values @ matrix).T, strict=True)) | {"weight": c.weights} for c in chains)
        return lensloop.components(*mapped, list("abcde"), linear=linear).linear.eigenvalues

    units, transform = (
        np.diag(10.0 ** rng.uniform(-9, 9, 5)),
        rng.standard_normal((5, 5)) / chains[0].values.std(0)[:, None],
    )
    for name, matrix, linear in (("units", units, False), ("a linear map", transform, True)):
        change = abs(compute_eigenvalues(matrix, linear) / compute_eigenvalues(np.eye(5), linear) - 1).max()
        print(f"Largest relative change of an eigenvalue under {name}: {change:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--chains", nargs="*", default=[])
    options = parser.parse_args()
    for chain in options.chains:
        for burn_in in (None, 0.3):
            samples = lensloop.read_samples(chain, ["S8"], burn_in=burn_in)
            print(f"{chain}: S8 = {samples.mean['S8']:.4f} ± {samples.std['S8']:.4f}; {samples.report['burn_in']}")
    report_components(options.directory)
    if options.seeds:
        report_shifts(options.directory, options.seeds)


if __name__ == "__main__":
    main()
