"""CPU time and peak memory of a simulation, and one realisation's cost beside its FFTs and random numbers."""

import argparse
import dataclasses
import resource
import time

import ducc0
import numpy as np

from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}


def time_call(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def run_minimal_realisation(survey, repeat_count):
    """Run the irreducible work of a realisation: noise for the footprint, two forward FFTs and one inverse."""
    rng = np.random.Generator(np.random.SFC64(0))
    shear, count = np.ones((survey.bins, 2, *survey.shape), np.float32), 2 * survey.footprint.sum()
    for _ in range(repeat_count):
        rng.standard_normal(count, dtype=np.float32)
        ducc0.fft.c2r(ducc0.fft.r2c(shear, axes=(2, 3))[:, 0], axes=(1, 2), lastsize=survey.shape[1], forward=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", help="one map, used for every bin")
    parser.add_argument("redshifts", nargs="+")
    parser.add_argument("--side", type=int, help="tile the counts to this many pixels a side")
    parser.add_argument("--pixel-arcmin", type=float, default=4.5)
    parser.add_argument("--model", default="lognormal")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    settings = SurveySettings(
        counts=[args.counts] * len(args.redshifts),
        redshifts=args.redshifts,
        pixel_arcmin=args.pixel_arcmin,
        shape_noise=0.2865,
    )
    survey = read_survey(settings, ".")
    if args.side:
        padding = [(0, 0), *((0, args.side - n) for n in survey.shape)]
        survey = dataclasses.replace(survey, counts=np.pad(survey.counts, padding, mode="wrap"))
    model, summaries = ModelSettings(spectrum="halofit", model=args.model), SummarySettings(use=["power", "peaks"])
    setup_seconds, simulator = time_call(LensingSimulator, survey, model, summaries)
    simulator.model.make_field(PARAMS)  # Loads pyccl.
    times = []
    for seed in range(args.repeats):
        field_seconds = time_call(simulator.model.make_field, PARAMS)[0]
        maps_seconds, maps = time_call(simulator.maps, PARAMS, seed)
        summary_seconds = time_call(simulator.summarise, maps, PARAMS, seed)[0]
        minimal_seconds = time_call(run_minimal_realisation, survey, simulator.realisations)[0]
        times.append(
            (
                maps_seconds + summary_seconds,
                field_seconds,
                maps_seconds - field_seconds,
                summary_seconds,
                summary_seconds / minimal_seconds,
            )
        )
        del maps
    print(f"{survey.counts.shape}, {simulator.patches} patches, {len(simulator.feature_names)} features")
    print(
        f"setup {setup_seconds:.3f} s; peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )
    print(
        "simulation {:.2f} s = spectra {:.2f} + patches {:.2f} + noise and summaries {:.2f} "
        "({:.2f} times their FFTs and random numbers)".format(*np.median(times, axis=0))
    )


if __name__ == "__main__":
    main()
