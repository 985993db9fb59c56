"""A subprocess of `speed.py`: from 20 shells' spectra to four bins' shear, with ℓmax = 2 nside."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
from timing import report_timing

SHELL_COUNT, COMPARED_SHELLS = 20, (1, 5, 19)


def time_lensloop(directory, nside, mask=None):
    from lensloop.simulators.cosmology.line_of_sight import LineOfSight
    from lensloop.simulators.models.shells.lognormal import sample_random_shells
    from lensloop.simulators.models.shells.renderer import compute_born_sum
    from lensloop.simulators.models.shells.size import compute_sky_size
    from lensloop.simulators.models.shells.views import FootprintView
    from lensloop.simulators.models.shells.windows import Shells
    from lensloop.simulators.numerics.sphere import Rings
    from lensloop.simulators.settings import ModelSettings, SurveySettings
    from lensloop.simulators.survey import read_survey

    keys = {"nside": nside, "mask": mask, "galaxies_per_arcmin2": 1, "shape_noise": 0.3, "smail": {"z0": 0.5}}
    survey = read_survey(SurveySettings(**keys), ".")
    size = compute_sky_size(survey, ModelSettings(), 1, np.ones(1))
    view = FootprintView(survey, size)
    z = np.linspace(0, 2.2, 221)
    n_of_z = np.exp(-0.5 * ((z - np.array([[0.35], [0.6], [0.9], [1.3]])) / 0.3) ** 2)
    line_of_sight = LineOfSight({"omega_m": 0.3, "sigma_8": 0.8}, z, n_of_z)
    shells, rings = Shells(line_of_sight, SHELL_COUNT), Rings.from_gauss_legendre(nside, size.layout.bands)
    auto, cross = shells.compute_spectra(rings.lmax)
    centres = np.interp(
        np.r_[0, shells.radii, shells.max_distance + shells.spacing], line_of_sight.chi, line_of_sight.z
    )
    distances = {"z": line_of_sight.z, "chi": line_of_sight.chi / 2997.92458}
    np.savez(
        directory / "inputs.npz",
        auto=auto,
        cross=cross,
        centres=centres,
        shares=shells.compute_source_planes()[0],
        **distances,
    )

    def simulate_sky():
        rng, is_split = np.random.Generator(np.random.SFC64(0)), mask is not None
        matter = sample_random_shells(rings, auto, cross, 1.0, rng, is_split)
        kappa = compute_born_sum(rings, shells.compute_born_weights(), matter)
        return [view.synthesise_shear(alm) for alm in kappa]

    report_timing(simulate_sky, repeat_count=3)


class TabulatedCosmology:
    """The cosmology interface of GLASS, implemented with a distance table."""

    Omega_m0, hubble_distance = 0.3, 1.0

    def __init__(self, z, chi):
        self._table = np.r_[0, z], np.r_[0, chi]

    def H_over_H0(self, z):
        return np.sqrt(0.3 * (1 + z) ** 3 + 0.7)

    def transverse_comoving_distance(self, z, z2=None):
        chi = np.interp(z, *self._table)
        return chi if z2 is None else np.interp(z2, *self._table) - chi


def time_peer(directory, nside, mask=None):
    """GLASS simulates the full sky for any `mask`."""
    import glass
    import healpy

    # Nothing is lensed by the observer's own shell, so neither code draws it.
    warnings.filterwarnings("ignore", "first triangular window")
    # GLASS would download pixel weights. A plain sum is what lensloop does, and GLASS's fastest way too.
    analyse = healpy.map2alm
    healpy.map2alm = lambda maps, lmax, pol, **_: analyse(maps, lmax=lmax, pol=pol, iter=0)
    inputs = dict(np.load(directory / "inputs.npz"))
    windows, empty_spectrum = glass.linear_windows(inputs["centres"]), np.zeros(0)
    spectra = [
        (inputs["auto"][i], inputs["cross"][i - 1], empty_spectrum)[min(i - j, 2)]
        for i in range(SHELL_COUNT)
        for j in range(i, -1, -1)
    ]

    def simulate_sky():
        fields = glass.lognormal_fields(windows)
        gaussian = glass.solve_gaussian_spectra(fields, spectra)
        matter = glass.generate(fields, gaussian, nside, ncorr=1, rng=np.random.default_rng(0))
        planes = glass.MultiPlaneConvergence(TabulatedCosmology(inputs["z"], inputs["chi"]))
        kappa = np.zeros((4, 12 * nside**2))
        for index, delta in enumerate(matter):
            planes.add_window(delta, windows[index])
            for total, fraction in zip(kappa, inputs["shares"][:, index], strict=True):
                total += fraction * planes.kappa
            if index in COMPARED_SHELLS:
                np.save(directory / f"{index}.npy", delta[::16])
        return [glass.from_convergence(total, 2 * nside, shear=True, discretized=False) for total in kappa]

    report_timing(simulate_sky, repeat_count=3 if nside < 512 else 1)


class GlassOrderGenerator:
    """Returns the random numbers that GLASS draws, which it orders by ℓ first and sums in pairs where m = 0."""

    def __init__(self, lmax):
        self._rng, self._lmax = np.random.default_rng(0), lmax
        m, ell = np.triu_indices(lmax + 1)
        self._order = ell * (ell + 1) // 2 + m

    def standard_normal(self, shape, dtype):
        numbers = self._rng.standard_normal(shape)[self._order]
        numbers[: self._lmax + 1, 0] = numbers[: self._lmax + 1].sum(axis=1) / np.sqrt(2)
        return numbers.astype(dtype)


def check_agreement(directory, nside, mask=None):
    """Compare shells on GLASS's HEALPix pixels. The Gauss–Legendre grid samples the same fields at other points."""
    from lensloop.simulators.models.shells.lognormal import sample_random_shells
    from lensloop.simulators.numerics.sphere import Rings

    inputs, errors = np.load(directory / "inputs.npz"), {}
    for index, delta in sample_random_shells(
        Rings.from_cap(nside), inputs["auto"], inputs["cross"], 1.0, GlassOrderGenerator(2 * nside)
    ):
        if index in COMPARED_SHELLS:
            peer_values = np.load(directory / f"{index}.npy")
            errors[f"shell {index}: rms difference over rms"] = (
                f"{np.std(delta[::16] - peer_values) / peer_values.std():.1e}"
            )
    print(json.dumps(errors))


if __name__ == "__main__":
    {"lensloop": time_lensloop, "peer": time_peer, "check": check_agreement}[sys.argv[1]](
        Path(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:]
    )
