"""Area and calibration of the (Ωm, σ8) posterior for combinations of summaries, on mocks that nothing was trained on.

    python held_out.py lsst power power+cdf power+l1_norm+cnn

Each case joins summaries with "+", and is compared with the first. With `--model gaussian` and no mask, E power is all
that there is to learn. With `--shuffle`, the simulations' parameters are permuted, and there is nothing.
"""

import argparse
import dataclasses
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy import special

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.round import update_fit
from lensloop.learners.settings import LearnerSettings
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY
from lensloop.simulators.survey import read_survey

GRID_SHAPE = 32, 64


@dataclasses.dataclass(frozen=True)
class Scenario:
    survey: object
    omega_m: tuple
    s_8: tuple
    realisations: int = 32
    mocks_per_cosmology: int = 4
    tables: dict = dataclasses.field(default_factory=dict)

    @property
    def space(self):
        parameters = {"omega_m": {"uniform": self.omega_m}, "sigma_8": {"uniform": (0.2, 1.9)}}
        return ParameterSpace({k: Parameter(**v) for k, v in (parameters | {"s_8": {"bounds": self.s_8}}).items()})


def make_lsst_scenario(args):
    """A patch 10° wide, with five equal bins of the LSST year 10 n(z) and photo-z errors of 0.05 (1 + z)."""
    settings = SurveySettings(
        pixels=args.pixels, pixel_arcmin=600 / args.pixels, galaxies_per_arcmin2=27 / 5, shape_noise=0.26,
        smail=[{"z0": 0.5}] * 5,
    )  # fmt: skip
    z = np.linspace(0, 3.5, 176)
    total = z**2 * np.exp(-((z / 0.11) ** 0.68))
    edges = np.r_[-np.inf, np.interp([0.2, 0.4, 0.6, 0.8], total.cumsum() / total.sum(), z), np.inf]
    n_of_z = total * np.diff(special.ndtr((edges[:, None] - z) / (0.05 * (1 + z))), axis=0)
    survey = dataclasses.replace(read_survey(settings, "."), z=z, n_of_z=n_of_z / np.trapezoid(n_of_z, z)[:, None])
    # The network sees the multipoles of the other summaries: up to 2/3 of the Nyquist frequency, or 3000.
    tables = {"cnn": {"ell_max": min(12 * args.pixels, 3000), "pixels": args.pixels}}
    if args.pairs:
        tables["cdf"] = {"combinations": [*([i] for i in range(5)), *([i, i + 1] for i in range(4)), list(range(5))]}
    return Scenario(survey, (0.15, 0.55), (0.68, 0.94), tables=tables)


def make_des_sv_scenario(args):
    """The footprint and n(z) of `--files COUNTS NZ`."""
    settings = SurveySettings(counts=args.files[0], redshifts=args.files[1], pixel_arcmin=4.5, shape_noise=0.2865)
    return Scenario(read_survey(settings, "."), (0.1, 0.8), (0.45, 1.05))


def make_square_scenario(args):
    """One bin with uniform noise and no mask. The bands cover every multipole of the network's input."""
    smail = {"z0": 0.567, "alpha": 4, "beta": 2}
    settings = SurveySettings(pixels=64, pixel_arcmin=4.5, galaxies_per_arcmin2=10, shape_noise=0.2865, smail=smail)
    tables = {"power": {"edges": [50, 160, 280, 450, 700, 1050, 1600, 2400]}}
    return Scenario(read_survey(settings, "."), (0.1, 0.8), (0.45, 1.05), tables=tables)


def make_sphere_scenario(args):
    """A cap of 1,500 deg² at nside 256, with two bins of 10 galaxies per arcmin²."""
    smail = [{"z0": 0.35}, {"z0": 0.7}]
    settings = SurveySettings(nside=256, area_deg2=1500, galaxies_per_arcmin2=10, shape_noise=0.26, smail=smail)
    return Scenario(read_survey(settings, "."), (0.15, 0.55), (0.68, 0.94), realisations=4, mocks_per_cosmology=1)


SCENARIOS = {
    "lsst": make_lsst_scenario,
    "des_sv": make_des_sv_scenario,
    "square": make_square_scenario,
    "sphere": make_sphere_scenario,
}


def simulate_part(scenario, model, summaries, theta, seeds):
    """Return each simulation's data vectors and its network inputs."""
    simulator, results = LensingSimulator(scenario.survey, model, summaries), []
    for params, seed in zip(map(scenario.space.get_parameter_values, theta), seeds.tolist(), strict=True):
        maps = simulator.maps(params, seed)
        results.append((simulator.summarise(maps, params, seed), simulator.make_network_maps(maps, params, seed)))
    return results


def simulate_suite(scenario, model, summaries, count, seed, worker_count):
    """Return parameters from the prior, data vectors (simulation, realisation, feature), and the network inputs."""
    theta, seeds = sample_prior_sobol(scenario.space, count, seed), 10**6 * seed + np.arange(count)
    parts = [np.array_split(values, worker_count) for values in (theta, seeds)]
    with ProcessPoolExecutor(worker_count) as pool:
        apply = pool.map if worker_count > 1 else map
        results = [
            result for part in apply(partial(simulate_part, scenario, model, summaries), *parts) for result in part
        ]
    return theta, np.array([vectors for vectors, _ in results]), [maps for _, maps in results]


def score_mocks(scenario, task, simulations, truths, mocks):
    """Return each mock's 68% area, σ(S8), the posterior mass above the truth's density, and that log density."""
    task = dataclasses.replace(task, observed=np.median(mocks, axis=0))
    fit = update_fit(task, simulations, None, False, np.random.default_rng(task.seed))[0]
    ranges = scenario.omega_m, scenario.s_8
    axes = [low + (high - low) * (np.arange(n) + 0.5) / n for (low, high), n in zip(ranges, GRID_SHAPE, strict=True)]
    omega_m, s_8 = (axis.ravel() for axis in np.meshgrid(*axes))
    area = np.prod([axis[1] - axis[0] for axis in axes]) * (0.3 / omega_m) ** 0.5
    grid, ensemble = np.column_stack([omega_m, s_8 * (0.3 / omega_m) ** 0.5]), fit.likelihood.ensemble
    summaries = fit.model.cross_fit.compressors.compress_by_fold(fit.training.standardiser(mocks)).mean(0)

    def compute_log_likelihood(prediction, values):
        by_member = ensemble.compute_log_likelihoods(prediction, [values] * len(ensemble.members))
        return fit.likelihood.combine_members(by_member)

    on_grid, scores = ensemble.predict(fit.coordinates.to_points(grid)), []
    at_truths = compute_log_likelihood(ensemble.predict(fit.coordinates.to_points(truths)), summaries)
    for values, at_truth in zip(summaries, at_truths, strict=True):
        logs = compute_log_likelihood(on_grid, values)
        log_evidence, order = special.logsumexp(logs, b=area), np.argsort(logs)[::-1]
        mass = np.exp(logs - log_evidence) * area
        region = np.interp(0.68, np.cumsum(mass[order]), np.cumsum(area[order]))
        width = np.cov(s_8, aweights=mass, ddof=0) ** 0.5
        scores.append((region, width, mass[logs > at_truth].sum(), at_truth - log_evidence))
    return np.array(scores)


def score_case(scenario, task, view, columns, suite, held_out):
    """Fit the features `columns` of `suite`, and a network if `view` is given. Return the scores of `held_out`."""
    (theta, vectors, inputs), (truths, mocks, mock_inputs) = suite, held_out
    simulations = Simulations(theta, vectors[..., columns], np.full(len(theta), vectors.shape[1]))
    truths, mocks = truths.repeat(mocks.shape[1], axis=0), np.concatenate(mocks)[:, columns]
    if view:
        from lensloop.learners.cnn.round import fit_map_compression

        images = [image for maps in mock_inputs for image in maps[NOISY_INPUTS_KEY]]
        clean, noisy = ([maps[key] for maps in inputs] for key in (NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY))
        maps = Maps(clean, noisy, images[0], view.sample_noise, view.symmetries, view.example_tile_count)
        compression = fit_map_compression(dataclasses.replace(task, observed=mocks[0]), simulations, maps, None)
        simulations, mocks = compression.simulations, compression.extend_vectors(mocks, images)
    return score_mocks(scenario, task, simulations, truths, mocks)


def format_scores(scores, reference):
    """Compare two cases' scores, each (repeat, cosmology, mock, score). Errors are from the scatter of cosmologies."""
    (areas, logs), (reference_areas, reference_logs) = (s[..., [0, 3]].mean((0, 2)).T for s in (scores, reference))
    ratio, root_count = areas.mean() / reference_areas.mean(), np.sqrt(len(areas))
    # An overconfident posterior also has a small area; the log density at the truth is a proper score.
    gains, coverage = logs - reference_logs, np.mean(scores[..., 2] < 0.68, axis=(1, 2))
    return (
        f"area {areas.mean():.5f}, ratio {ratio:.3f} ± "
        f"{np.std(areas - ratio * reference_areas) / reference_areas.mean() / root_count:.3f}; "
        f"{gains.mean():+.2f} ± {gains.std() / root_count:.2f} nats; σ(S8) {scores[..., 1].mean():.4f}; "
        f"68%: {coverage.mean():.1%} ({coverage.min():.1%} to {coverage.max():.1%}), "
        f"95%: {np.mean(scores[..., 2] < 0.95):.1%} of {scores[0, ..., 0].size} mocks"
    )


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--files", nargs=2, metavar=("COUNTS", "NZ"))
    parser.add_argument("--pixels", type=int, default=128, help="per side of the lsst patch")
    parser.add_argument("--pairs", action="store_true", help="on the lsst patch, cdf also sums neighbouring bins")
    parser.add_argument("--model", default="lognormal")
    parser.add_argument("--shift-scale", type=float, default=1, help="multiplies the lognormal shifts")
    parser.add_argument("--simulations", type=int, default=96)
    parser.add_argument("--mocks", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=1, help="independent training suites, scored on the same mocks")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--loss", default="mse")
    parser.add_argument("--compressors", nargs="+", default=LearnerSettings().compressors)
    parser.add_argument("--shuffle", action="store_true")
    return parser.parse_args(arguments)


def main():
    args = parse_arguments()
    scenario = SCENARIOS[args.scenario](args)
    summaries = SummarySettings(use=list(dict.fromkeys("+".join(args.cases).split("+"))), **scenario.tables)
    model, mock_model = (
        ModelSettings(model=args.model, shift_scale=args.shift_scale, realisations=count)
        for count in (scenario.realisations, scenario.mocks_per_cosmology)
    )
    pipeline = LensingSimulator(scenario.survey, model, summaries).summaries
    cosmology_count = args.mocks // scenario.mocks_per_cosmology
    held_out = simulate_suite(scenario, mock_model, summaries, cosmology_count, 0, args.workers)
    scores, seconds = {case: [] for case in args.cases}, dict.fromkeys(args.cases, 0.0)
    for repeat in range(args.repeats):
        theta, *data = simulate_suite(scenario, model, summaries, args.simulations, 1 + repeat, args.workers)
        suite = np.random.default_rng(repeat).permutation(theta) if args.shuffle else theta, *data
        task = Task(
            scenario.space, np.zeros(1), repeat, LearnerSettings(cnn={"loss": args.loss}, compressors=args.compressors)
        )
        for case in args.cases:
            columns, start = [name.split("/")[0] in case.split("+") for name in pipeline.names], time.perf_counter()
            view = pipeline.network_summary if "cnn" in case.split("+") else None
            values = score_case(scenario, task, view, columns, suite, held_out)
            scores[case].append(values.reshape(cosmology_count, scenario.mocks_per_cosmology, -1))
            seconds[case] += (time.perf_counter() - start) / args.repeats
            if repeat + 1 == args.repeats:
                text = format_scores(np.array(scores[case]), np.array(scores[args.cases[0]]))
                print(f"{case}, {sum(columns)} features, {seconds[case]:.0f} s: {text}", flush=True)


if __name__ == "__main__":
    main()
