"""Compare full-sky N-body convergence with a ray-traced map, with and without the power correction."""

import argparse
import functools

import healpy
import numpy as np
from scipy import stats

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.models.nbody.lightcone import LightCone
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import ModelSettings, SummarySettings
from lensloop.simulators.survey import ARCMIN, Survey

PARAMS = {"omega_m": 0.279, "sigma_8": 0.82, "h": 0.7, "omega_b": 0.046, "n_s": 0.97}
SOURCE_Z = 0.5078
EDGES = [50, 100, 150, 200]
NARROW_EDGES = list(range(50, 201, 10))
"""The scatter is pooled over these bands, since that of one band needs hundreds of seeds."""


def measure_statistics(kappa):
    """Return the spectrum without the pixel window, and the skewness after smoothing with σ = 30′."""
    rings = sphere.Rings.from_cap(healpy.get_nside(kappa))
    alm = rings.analyse_scalar(kappa.astype(np.float32)) / sphere.expand_to_alm(
        sphere.compute_pixel_window(rings.nside)
    )
    ell = np.arange(rings.lmax + 1)
    smoothed = rings.synthesise_scalar(alm * sphere.expand_to_alm(np.exp(-0.5 * ell * (ell + 1) * (30 * ARCMIN) ** 2)))
    return healpy.alm2cl(alm.astype(complex)), stats.skew(smoothed.astype(float))


def average_in_bands(spectra, edges=EDGES):
    return np.add.reduceat(spectra, edges, axis=-1)[..., :-1] / np.diff(edges)


def measure_relative_scatter(spectra, edges):
    """Return each band's standard deviation between seeds, relative to that of a Gaussian field."""
    powers = average_in_bands(spectra, edges)
    return powers.std(axis=0, ddof=1) / powers.mean(axis=0) * np.sqrt(np.diff(np.square(edges)) / 2)


def cache_transfer_function():
    """Reuse the first simulation's transfer function, which is independent of the seed."""
    cones, transfer = [], LightCone.compute_transfer
    compute_cached_transfer = functools.cache(lambda: transfer(cones[0]))
    LightCone.compute_transfer = lambda cone: cones.append(cone) or compute_cached_transfer()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kappa", help="a map of Takahashi et al. 2017 with sources at z = 0.5078")
    parser.add_argument("--nside", type=int, default=144)
    parser.add_argument("--box", type=float, default=512)
    parser.add_argument("--particles", type=int, default=128)
    parser.add_argument("--shells", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    np.set_printoptions(precision=3, suppress=True)
    z, n_of_z = SOURCE_Z + np.array([-1e-3, 0, 1e-3]), np.array([[0, 1e3, 0]])
    survey = Survey(np.ones((1, 12 * args.nside**2)), sphere.get_pixel_side(args.nside) / ARCMIN, np.ones(1), z, n_of_z)
    reference_spectrum, skewness = measure_statistics(healpy.read_map(args.kappa))
    halofit = average_in_bands(LineOfSight(PARAMS, z, n_of_z, "halofit").compute_spectra(300)(np.arange(300))[0])
    reference_bands = average_in_bands(reference_spectrum)
    print(f"bands {EDGES}. The ray-traced map: {reference_bands / halofit} of halofit, skewness {skewness:.3f}")
    cache_transfer_function()
    size, pooled = {"box": args.box, "particles": args.particles}, {}
    for name, model in {
        "lognormal": {"model": "lognormal"},
        "uncorrected": {"model": "nbody", "nbody": size | {"correction": False}},
        "corrected": {"model": "nbody", "nbody": size},
    }.items():
        settings = ModelSettings(spectrum="halofit", shells=args.shells, **model)
        simulator = LensingSimulator(survey, settings, SummarySettings(power={"edges": EDGES}))
        rows = [measure_statistics(simulator.maps(PARAMS, seed)["kappa"][0]) for seed in range(args.seeds)]
        spectra, skews = map(np.array, zip(*rows, strict=True))
        mean, pooled[name] = (
            average_in_bands(spectra).mean(axis=0),
            np.sqrt(np.mean(measure_relative_scatter(spectra, NARROW_EDGES) ** 2)),
        )
        print(f"{name}: {mean / reference_bands} of that map, {mean / halofit} of halofit")
        print(f"  skewness {skews.mean():.3f} ± {skews.std(ddof=1):.3f}, {skews.mean() / skewness:.2f} of that map's")
        print(
            f"  scatter over a Gaussian field's: {measure_relative_scatter(spectra, EDGES)}; "
            f"in bands 10 wide {pooled[name]:.3f}"
        )
    print(f"scatter in bands 10 wide, corrected over uncorrected: {pooled['corrected'] / pooled['uncorrected']:.3f}")


if __name__ == "__main__":
    main()
