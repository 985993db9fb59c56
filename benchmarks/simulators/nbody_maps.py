"""Noisy N-body shear maps against their true convergence, and against simulations at their cosmology."""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage, stats

from lensloop.simulators.io.arrays import read_array
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, ShearSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_shear, read_survey

SMOOTHING_ARCMIN = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("counts", "redshifts", "g1", "g2", "kappa"):
        parser.add_argument(name)
    parser.add_argument("--pixel-arcmin", type=float, default=4.5)
    parser.add_argument("--shape-noise", type=float, default=0.2865)
    parser.add_argument("--at", type=float, nargs=2, default=(0.25, 0.8), metavar=("OMEGA_M", "SIGMA_8"))
    parser.add_argument("--simulations", type=int, default=16)
    args = parser.parse_args()
    settings = SurveySettings(
        counts=args.counts, redshifts=args.redshifts, pixel_arcmin=args.pixel_arcmin, shape_noise=args.shape_noise
    )
    survey = read_survey(settings, ".")
    inside = survey.footprint[0]
    truth = ndimage.gaussian_filter(read_array(Path(args.kappa)), SMOOTHING_ARCMIN / args.pixel_arcmin)
    for flip in (True, False):
        shear = read_shear(ShearSettings(shear=[args.g1, args.g2], flip_e2=flip), survey, ".")
        for weighting in ("uniform", "inverse_variance"):
            e = mass_maps(survey, shear, SMOOTHING_ARCMIN, weighting)[0][0]
            print(f"flip_e2={flip}, {weighting}: E against κ {np.corrcoef(e[inside], truth[inside])[0, 1]:.3f}")

    params = dict(zip(("omega_m", "sigma_8"), args.at, strict=True))
    field = LensingSimulator(survey, ModelSettings(spectrum="halofit"), SummarySettings()).model.make_field(params)
    rng = np.random.default_rng(0)
    patches = [kappa[0] * inside for _ in range(args.simulations) for kappa in field.sample_box(rng)[0]]
    smoothed = np.array([ndimage.gaussian_filter(k, SMOOTHING_ARCMIN / args.pixel_arcmin)[inside] for k in patches])
    for name, moment in (("rms", np.std), ("skewness", stats.skew)):
        values = moment(smoothed, axis=1)
        print(f"smoothed κ, {name}: {moment(truth[inside]):.3g}; lognormal {values.mean():.3g} ± {values.std():.2g}")

    for model in ("gaussian", "lognormal"):
        simulator = LensingSimulator(
            survey, ModelSettings(spectrum="halofit", model=model), SummarySettings(use=["power", "peaks"])
        )
        rows = np.concatenate([simulator(params, seed) for seed in range(args.simulations)])
        residual = simulator.observe(shear) - rows.mean(axis=0)
        for prefix in ("power", "peaks", ""):
            is_selected = np.char.startswith(simulator.feature_names, prefix)
            chi2 = residual[is_selected] @ np.linalg.solve(np.cov(rows[:, is_selected].T), residual[is_selected])
            count = is_selected.sum()
            print(f"{model} {prefix or 'both'}: χ² = {chi2:.1f} for {count}, p = {stats.chi2.sf(chi2, count):.2f}")


if __name__ == "__main__":
    main()
