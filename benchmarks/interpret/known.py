"""Parameter shifts whose answers are known, against their targets.

    python benchmarks/interpret/known.py [--seeds 10] [--only curved:6:3 ...]

Each case has an exact density for its differences. Zero is moved along a ray until the exact tension, counted among
four million draws, is the one asked for. The parameters are then mixed by a random matrix.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from lensloop.learners.interpret.differences import Differences
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.interpret.shift import estimate_parameter_shift

SAMPLE_COUNT = 100_000
SECOND_CHAIN_STD = 0.4
"""The width of the second chain, in the units of the first."""
CURVATURE = 0.6
TOLERANCE = {1: 0.1, 2: 0.1, 3: 0.1, 4: 0.2, 5: 0.3}
CASES = [
    *("gaussian:2:1", "curved:2:4", "two-mode:2:4", "two-copy:2:3", "gaussian:2:5", "halves:2:0"),
    *("curved:10:4", "two-mode:10:3", "gaussian:10:5", "curved:6:3", "two-copy:6:4", "two-mode:4:2"),
]


@dataclass
class ChainDistribution:
    """The first chain, to be convolved with a narrow Gaussian second chain. Coordinates after two are N(0, 1)."""

    name: str
    dimension: int

    def draw_samples(self, count, rng):
        x = rng.standard_normal((count, self.dimension))
        if self.name in ("curved", "two-copy"):
            x[:, 1] = 0.6 * x[:, 1] + CURVATURE * (x[:, 0] ** 2 - 1)
        elif self.name == "two-mode":
            minor = rng.random(count) < 0.35
            x[minor, :2] = x[minor, :2] * 0.7 + [4.5, 1.0]
        return x

    def compute_log_density(self, x):
        """Return the unnormalised log density of the differences at `x`, (point, parameter)."""
        rest = -np.square(x[:, 2:]).sum(1) / (2 + 2 * SECOND_CHAIN_STD**2)
        if self.name == "two-mode":
            major, minor = 1 + SECOND_CHAIN_STD**2, 0.49 + SECOND_CHAIN_STD**2
            return rest + np.logaddexp(
                np.log(0.65 / major) - np.square(x[:, :2]).sum(1) / (2 * major),
                np.log(0.35 / minor) - np.square(x[:, :2] - [4.5, 1.0]).sum(1) / (2 * minor),
            )
        # Given the convolved first coordinate, the original one is Gaussian; quadrature integrates it out.
        total, variance = np.zeros(len(x)), 1 + SECOND_CHAIN_STD**2
        for node, weight in zip(*special.roots_hermitenorm(40), strict=True):
            u = x[:, 0] / variance + node * SECOND_CHAIN_STD / np.sqrt(variance)
            total += weight * np.exp(-((x[:, 1] - CURVATURE * (u**2 - 1)) ** 2) / (2 * (0.36 + SECOND_CHAIN_STD**2)))
        return rest - x[:, 0] ** 2 / (2 * variance) + np.log(total + 1e-300)

    def find_contour_points(self, sigma, count):
        """Return `count` points in random directions on the contour whose tension is `sigma`."""
        rng, tail = np.random.default_rng(0), 2 * stats.norm.sf(sigma)
        rays = rng.standard_normal((count, self.dimension))
        # Half of each ray lies in the two coordinates that are not Gaussian.
        rays[:, :2] *= np.sqrt(max(self.dimension - 2, 2) / 2)
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        if self.name == "gaussian":
            return rays * np.sqrt(stats.chi2.isf(tail, self.dimension) * (1 + SECOND_CHAIN_STD**2))
        draws = (
            self.draw_samples(10**5, rng) + SECOND_CHAIN_STD * rng.standard_normal((10**5, self.dimension))
            for _ in range(40)
        )
        level = np.quantile(np.concatenate([self.compute_log_density(x) for x in draws]), tail)
        return [
            optimize.brentq(lambda r, ray=ray: self.compute_log_density(r * ray[None])[0] - level, 0, 30) * ray
            for ray in rays
        ]


def sample_differences(distribution, zero, rng):
    transform = rng.standard_normal((distribution.dimension, distribution.dimension)) * 10 ** rng.uniform(
        -3, 2, distribution.dimension
    )
    if distribution.name == "halves":
        both = ChainDistribution("curved", distribution.dimension).draw_samples(SAMPLE_COUNT, rng) @ transform
        return Differences(*map(Samples.from_unweighted, np.split(both, 2)))
    first, second = (
        distribution.draw_samples(SAMPLE_COUNT, rng),
        zero + SECOND_CHAIN_STD * rng.standard_normal((SAMPLE_COUNT, distribution.dimension)),
    )
    if distribution.name == "two-copy":
        common = 3 * rng.standard_normal(first.shape)
        return Differences(Samples.from_unweighted((first + common) @ transform - (second + common) @ transform))
    return Differences(Samples.from_unweighted(first @ transform), Samples.from_unweighted(second @ transform))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", default=CASES, metavar="SHAPE:PARAMETERS:SIGMA")
    options = parser.parse_args()
    print("case            median  median |error|  worst  target  covered  extrapolated  fit passed  CPU s each")
    for case in options.only:
        name, dimension, sigma = case.split(":")
        distribution, sigma = ChainDistribution(name, int(dimension)), int(sigma)
        zeros = distribution.find_contour_points(sigma, options.seeds) if sigma else [None] * options.seeds
        start = time.process_time()
        shifts = [
            estimate_parameter_shift(sample_differences(distribution, z, np.random.default_rng(i)), i)
            for i, z in enumerate(zeros)
        ]
        errors = np.array([shift.sigma - sigma for shift in shifts])
        covered = sum(shift.sigma_low <= sigma <= (shift.sigma_high or np.inf) for shift in shifts)
        print(
            f"{case:15} {sigma + np.median(errors):6.2f} {np.median(abs(errors)):15.3f} {abs(errors).max():6.2f}"
            f" {TOLERANCE.get(sigma, ''):>7} {covered:8} {sum(shift.extrapolated for shift in shifts):13}"
            f" {sum(shift.fit.passed for shift in shifts):11} {(time.process_time() - start) / len(shifts):11.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
