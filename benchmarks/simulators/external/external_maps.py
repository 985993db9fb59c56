"""External maps against the built-in models, an independent Born sum, and healpy on a ray-traced sky."""

import argparse
import time
import tracemalloc

import healpy
import numpy as np
import pyccl
from scipy import stats

from lensloop.simulators.external import ExternalSimulator
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ExternalSettings, ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
SURVEY_KEYS = {
    "galaxies_per_arcmin2": 1.5,
    "shape_noise": 0.26,
    "smail": [{"z0": 0.462, "alpha": 2, "beta": 2}, {"z0": 0.454, "alpha": 8, "beta": 2}],
}


def make_simulator(survey, output, summaries, **keys):
    return ExternalSimulator(survey, ExternalSettings(output=output, **keys), summaries)


def format_percentages(ratios):
    return " ".join(f"{100 * (ratio - 1):+.2f}%" for ratio in np.ravel(ratios))


def compare_round_trip(grid, edges, seed_count):
    """Print the noiseless band powers of a built-in model's κ, passed back as external, over the model's own."""
    survey, summaries = read_survey(SurveySettings(**SURVEY_KEYS, **grid), "."), SummarySettings(power={"edges": edges})
    built_in = LensingSimulator(survey, ModelSettings(patches=1), summaries)
    external, totals = make_simulator(survey, "convergence", summaries, patches=1), 0
    for seed in range(seed_count):
        maps = built_in.maps(PARAMS, seed)
        external.source = lambda params, seed, kappa=maps["kappa"]: kappa
        totals += np.array([built_in.observe(each["shear"][0]) for each in (external.maps({}, 0), maps)])
    print(f"κ passed back, {grid}, bands {edges}:", format_percentages(totals[0] / totals[1]))


def compare_born_sum(nside=64, shell_count=60):
    """Print the error of κ against the integrals of pyccl's lensing kernel over each shell."""
    survey = read_survey(SurveySettings(**SURVEY_KEYS, nside=nside), ".")
    z_edges = np.expm1(np.linspace(0, np.log(3.5), shell_count + 1))
    delta = np.random.default_rng(0).lognormal(-0.02, 0.2, (shell_count, 12 * nside**2)) - 1
    cosmology = pyccl.Cosmology(Omega_c=0.256, Omega_b=0.044, h=0.7, n_s=0.95, sigma8=0.8, w0=-0.8)
    distances = cosmology.comoving_radial_distance(1 / (1 + z_edges))
    chi = np.linspace(distances[:-1], distances[1:], 50)
    tracers = [pyccl.WeakLensingTracer(cosmology, dndz=(survey.z, n)) for n in survey.n_of_z]
    weights = [np.trapezoid(tracer.get_kernel(chi.ravel())[0].reshape(chi.shape), chi, axis=0) for tracer in tracers]
    simulator = make_simulator(survey, "shells", SummarySettings())
    simulator.source = lambda params, seed: {"delta": delta, "z_edges": z_edges}
    expected = weights @ delta
    errors = np.std(simulator.maps(PARAMS | {"w": -0.8}, 0)["kappa"] - expected, axis=1) / expected.std(axis=1)
    print("rms of κ minus the Born sum, over its rms:", format_percentages(1 + errors))


def compare_ray_traced_sky(path):
    """Print the E and B power of the shear of the HEALPix convergence in `path`, and its E map's skewness."""
    kappa = healpy.read_map(path)
    nside = healpy.get_nside(kappa)
    survey = read_survey(SurveySettings(**SURVEY_KEYS | {"smail": {"z0": 0.34}}, nside=nside), ".")
    edges = np.geomspace(10, 1.5 * nside, 7).round().astype(int)
    simulator = make_simulator(survey, "convergence", SummarySettings(power={"edges": edges.tolist()}), realisations=1)
    simulator.source = lambda params, seed: path
    maps, mode_counts = simulator.maps({}, 0), 2 * np.arange(edges[-1]) + 1

    def average_bands(spectrum):
        sums = (np.add.reduceat(values, edges[:-1]) for values in (spectrum[: edges[-1]] * mode_counts, mode_counts))
        return np.divide(*sums)

    expected = average_bands(healpy.anafast(kappa))
    print(f"E power over healpy's, bands {edges}:", format_percentages(simulator.observe(maps["shear"][0]) / expected))
    noisy_shear = next(simulator.iterate_noisy_shear(maps, {}, 0))[1][0]
    noiseless_b, noisy_b = (
        average_bands(healpy.anafast([0 * kappa, *shear], lmax=2 * nside)[2])
        for shear in (maps["shear"][0, 0], noisy_shear)
    )
    noise = (survey.noise.mean() * survey.pixel) ** 2
    deviations = (noisy_b / noise - 1) * np.sqrt(np.diff(edges**2) / 2)
    print(
        f"noiseless B over E: at most {np.max(noiseless_b / expected):.0e}; noisy B minus noise in σ:",
        deviations.round(1),
    )
    e_map, smoothed = mass_maps(survey, maps["shear"][0], 30)[0][0], healpy.smoothing(kappa, sigma=np.radians(0.5))
    print(f"skewness at σ = 30′: E map {stats.skew(e_map):.3f}, κ {stats.skew(smoothed):.3f}")


def measure_streaming(shell_count, fast_ranges=None, map_nside=1024):
    """Print the peak memory and the time of observing shells at nside 256, without those of making them."""
    survey = read_survey(SurveySettings(**SURVEY_KEYS, nside=256, area_deg2=4143), ".")
    simulator = ExternalSimulator(survey, ExternalSettings(output="shells"), SummarySettings(), None, fast_ranges)
    delta = np.random.default_rng(0).standard_normal(12 * map_nside**2, np.float32) / 10
    z_edges = np.expm1(np.linspace(0, np.log(3), shell_count + 1))
    simulator.source = lambda params, seed: {"delta": (delta.copy() for _ in z_edges[1:]), "z_edges": z_edges}
    tracemalloc.start()
    start = time.process_time()
    simulator.maps(PARAMS, 0)
    seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{shell_count} shells of {delta.nbytes / 1e6:.0f} MB, fast {list(fast_ranges or ())}: "
        f"{peak_bytes / 1e6:.0f} MB, {seconds:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kappa", help="a ray-traced full-sky convergence map")
    args = parser.parse_args()
    compare_round_trip({"nside": 128}, [10, 32, 64, 96, 128], 8)
    compare_round_trip({"nside": 128, "area_deg2": 4143}, [10, 32, 64, 96, 128], 32)
    compare_round_trip({"pixels": 128, "pixel_arcmin": 4}, [85, 200, 450, 900], 100)
    compare_born_sum()
    compare_ray_traced_sky(args.kappa)
    for shell_count, fast_ranges in (
        (20, None),
        (80, None),
        (80, {"a_ia": (-3, 3), "dz1": (-0.1, 0.1), "dz2": (-0.1, 0.1)}),
    ):
        measure_streaming(shell_count, fast_ranges)


if __name__ == "__main__":
    main()
