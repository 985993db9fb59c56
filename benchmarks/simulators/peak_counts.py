"""Mean peak counts on the DES SV footprint, beside those of Jeffrey, Alsing & Lanusse 2021 and of the MICE map.

Also the size of the correction there, and what it does to the scatter between patches.
"""

import argparse
import time

import numpy as np

from lensloop.simulators.io.text import read_table
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, ShearSettings, SummarySettings, SurveySettings
from lensloop.simulators.summaries.peaks import find_peak_heights
from lensloop.simulators.survey import read_shear, read_survey

PUBLISHED = np.array([31.5, 38.6, 42.5, 42.9, 37.5, 29.6, 20.4, 13.1, 7.8, 4.3, 2.2])
"""The paper's mean over the mocks of its 74 cosmologies."""
MICE = {"omega_m": 0.25, "sigma_8": 0.8}
EDGES = np.linspace(0, 0.028, 12)


def compute_chi_squared(vector, rows):
    residual = vector - rows.mean(axis=0)
    return residual @ np.linalg.solve(np.cov(rows.T), residual)


def count_peaks_by_convention(survey, simulator, cosmologies):
    """Return the peak counts over the cosmologies, for each search region that the paper may have used."""
    rng, counts = np.random.default_rng(0), {}
    interior = np.pad(np.ones(np.subtract(survey.shape, 2), bool), 1)
    for seed, (omega_m, sigma_8, *_) in enumerate(cosmologies):
        for shear in simulator.maps({"omega_m": omega_m, "sigma_8": sigma_8}, seed)["shear"]:
            noisy = shear + survey.noise[:, None] * rng.standard_normal(shear.shape)
            e = mass_maps(survey, noisy, 10)[0][0]
            for name, inside in (("footprint", survey.footprint[0] & interior), ("whole map", interior)):
                counts.setdefault(name, []).append(np.histogram(find_peak_heights(e, inside), EDGES)[0])
    return {name: np.array(rows) for name, rows in counts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("counts", "redshifts", "g1", "g2", "cosmologies"):
        parser.add_argument(name)
    parser.add_argument("--particles", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    np.set_printoptions(precision=3, suppress=True, linewidth=150)
    settings = SurveySettings(counts=args.counts, redshifts=args.redshifts, pixel_arcmin=4.5, shape_noise=0.2865)
    survey = read_survey(settings, ".")
    peaks = {"smoothing_arcmin": 10, "weighting": "uniform", "edges": EDGES.tolist()}
    summaries = SummarySettings(use=["peaks", "power"], peaks=peaks, power={"ell_max": 700})

    def make_simulator(**model):
        return LensingSimulator(survey, ModelSettings(spectrum="halofit", **model), summaries)

    def run_model(name, **model):
        simulator, start = make_simulator(**model), time.process_time()
        maps = [simulator.maps(MICE, seed) for seed in range(args.seeds)]
        rows = np.concatenate([simulator.summarise(m, MICE, seed) for seed, m in enumerate(maps)])[:, :11]
        print(f"{name}: {rows.mean(axis=0).round(1)}, {(time.process_time() - start) / args.seeds:.1f} CPU s each")
        print(f"  χ² of MICE, for 11 bins: {compute_chi_squared(observed, rows):.1f}")
        return np.array([simulator.observe(shear) for m in maps for shear in m["shear"]])[:, 11:]

    observed = make_simulator().observe(read_shear(ShearSettings(shear=[args.g1, args.g2]), survey, "."))[:11]
    print(f"paper: {PUBLISHED}\nMICE: {observed}")
    size = {"box": 256, "particles": args.particles}
    halofit = run_model("lognormal", model="lognormal").mean(axis=0)
    corrected = run_model("nbody", model="nbody", nbody=size)
    uncorrected = run_model("nbody, uncorrected", model="nbody", nbody=size | {"correction": False})
    print("noiseless power in", *make_simulator().feature_names[11:])
    print(f"  corrected over uncorrected: {corrected.mean(axis=0) / uncorrected.mean(axis=0)}")
    print(f"  corrected over lognormal: {corrected.mean(axis=0) / halofit}")
    scatter = [rows.std(axis=0) / rows.mean(axis=0) for rows in (corrected, uncorrected)]
    print(f"  relative scatter, corrected over uncorrected: {scatter[0] / scatter[1]}")
    for name, rows in count_peaks_by_convention(
        survey, make_simulator(patches=4), read_table(args.cosmologies)[1]
    ).items():
        print(f"lognormal, the paper's cosmologies, peaks in the {name}: {rows.mean(axis=0).round(1)}")
        print(f"  χ² of the paper's mean, with one map's errors: {compute_chi_squared(PUBLISHED, rows):.1f}")


if __name__ == "__main__":
    main()
