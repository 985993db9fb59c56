"""Mean band powers of noiseless patches over pyccl's, at pyccl's own default accuracy."""

import argparse
import itertools

import numpy as np
import pyccl

from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.settings import ModelSettings, SummarySettings, SurveySettings
from lensloop.simulators.survey import read_survey

EDGES = np.geomspace(150, 1500, 7)


def compute_pyccl_spectra(survey, params):
    """Return a function from ℓ to C_ℓ for each bin pair."""
    cosmology = pyccl.Cosmology(
        Omega_c=params["omega_m"] - 0.044,
        Omega_b=0.044,
        h=0.7,
        n_s=0.95,
        sigma8=params["sigma_8"],
        transfer_function="eisenstein_hu",
    )
    z = np.linspace(survey.z[0], survey.z[-1], 2000)
    tracers = [pyccl.WeakLensingTracer(cosmology, dndz=(z, np.interp(z, survey.z, n))) for n in survey.n_of_z]
    nodes = np.geomspace(10, 1e5, 200)
    tables = {
        (i, j): np.log(pyccl.angular_cl(cosmology, tracers[i], tracers[j], nodes))
        for i, j in itertools.combinations_with_replacement(range(survey.bins), 2)
    }
    return {
        pair: lambda ell, table=table: np.exp(np.interp(np.log(ell + 1e-9), np.log(nodes), table))
        for pair, table in tables.items()
    }


def predict_band_powers(survey, spectra, alias_order):
    """Return (pair, band) powers with the pixel window. `alias_order` > 0 adds the power of sub-pixel modes."""
    ly, lx = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n, survey.pixel) for n in survey.shape), indexing="ij")
    power = np.zeros((len(spectra), *survey.shape))
    for m, n in itertools.product(range(-alias_order, alias_order + 1), repeat=2):
        y, x = ly + 2 * np.pi * m / survey.pixel, lx + 2 * np.pi * n / survey.pixel
        window = (np.sinc(y * survey.pixel / 2 / np.pi) * np.sinc(x * survey.pixel / 2 / np.pi)) ** 2
        power += [window * spectrum(np.hypot(y, x)) for spectrum in spectra.values()]
    return average_in_bands(survey, power)


def predict_e_power_with_leakage(survey, spectra):
    """Return the (pair, band) E power of a finite patch, with the pixel window.

    The patch's edges couple each mode to neighbours with other directions, so some E power leaks into B. The coupling
    is a triangular taper on the shear correlation function, which is evaluated on a grid four times as wide.
    """
    ly, lx = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(4 * n, survey.pixel) for n in survey.shape), indexing="ij")
    window = (np.sinc(ly * survey.pixel / 2 / np.pi) * np.sinc(lx * survey.pixel / 2 / np.pi)) ** 2
    taper = np.outer(*(np.maximum(1 - 4 * np.abs(np.fft.fftfreq(4 * n)), 0) for n in survey.shape))
    spin = np.exp(4j * np.arctan2(ly, lx))

    def convolve_with_patch_window(power):
        return np.fft.fft2(np.fft.ifft2(power) * taper)[::4, ::4]

    powers = (window * spectrum(np.hypot(ly, lx)) for spectrum in spectra.values())
    return average_in_bands(
        survey,
        np.array(
            [
                (convolve_with_patch_window(p) + convolve_with_patch_window(p * spin) / spin[::4, ::4]).real / 2
                for p in powers
            ]
        ),
    )


def average_in_bands(survey, power):
    ly, lx = (2 * np.pi * np.fft.fftfreq(n, survey.pixel) for n in survey.shape)
    band = np.digitize(np.hypot(ly[:, None], lx), EDGES)
    return np.array([power[:, band == index].mean(axis=1) for index in range(1, len(EDGES))]).T


def measure_band_powers(simulator, raw, params, pairs, box_count):
    """Return (pair, band) powers from a NumPy FFT of κ, and lensloop's E and E + B powers of the shear."""
    survey, field, rng = simulator.survey, simulator.model.make_field(params), np.random.default_rng(1)
    kappa_power, shear_power = np.zeros((len(pairs), *survey.shape)), 0
    for _ in range(box_count):
        for kappa, shear in zip(*field.sample_box(rng), strict=True):
            modes = np.fft.fft2(kappa)
            kappa_power += [(modes[i] * modes[j].conj()).real for i, j in pairs]
            shear_power += np.reshape([simulator.observe(shear), raw.observe(shear)], (2, len(pairs), -1))
    return average_in_bands(survey, kappa_power) * survey.pixel**2 / np.prod(survey.shape) / (
        4 * box_count
    ), *shear_power / (4 * box_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("redshifts", nargs="+", help="n(z) files")
    parser.add_argument("--pixels", type=int, default=256)
    parser.add_argument("--pixel-arcmin", type=float, default=4.5)
    parser.add_argument("--at", type=float, nargs=2, default=(0.3, 0.8), metavar=("OMEGA_M", "SIGMA_8"))
    parser.add_argument("--boxes", type=int, default=100, help="of four patches each")
    args = parser.parse_args()
    settings = SurveySettings(
        pixels=args.pixels,
        galaxies_per_arcmin2=1,
        pixel_arcmin=args.pixel_arcmin,
        shape_noise=0.3,
        redshifts=args.redshifts,
    )
    survey, params = read_survey(settings, "."), dict(zip(("omega_m", "sigma_8"), args.at, strict=True))
    spectra = compute_pyccl_spectra(survey, params)
    windowed, aliased, with_leakage = (
        predict_band_powers(survey, spectra, 0),
        predict_band_powers(survey, spectra, 4),
        predict_e_power_with_leakage(survey, spectra),
    )
    print("band edges", EDGES.round(), "\nmeasured / pyccl - 1 in %, for the worst bin pair of each band")
    for model in ("gaussian", "lognormal"):
        simulator, raw = (
            LensingSimulator(
                survey,
                ModelSettings(spectrum="halofit", model=model),
                SummarySettings(power={"edges": EDGES.tolist(), "estimator": estimator}),
            )
            for estimator in ("weighted", "raw")
        )
        kappa_power, e_power, total = measure_band_powers(simulator, raw, params, list(spectra), args.boxes)
        for label, ratio in (
            ("plain FFT of kappa / window", kappa_power / windowed),
            ("E + B of shear / window with aliases", total / aliased),
            ("E of shear / window", e_power / windowed),
            ("E of shear / window and edges", e_power / with_leakage),
        ):
            worst = ratio[np.abs(ratio - 1).argmax(axis=0), range(ratio.shape[1])]
            print(f"{model:10} {label:40}", *(f"{100 * (value - 1):+5.1f}" for value in worst))


if __name__ == "__main__":
    main()
