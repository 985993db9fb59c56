"""External convergence and shells: their maps against independent results, their layouts, and their refusals."""

import weakref

import healpy
import numpy as np
import pytest
from astropy.cosmology import Flatw0waCDM

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.parameters import check_parameters
from lensloop.simulators.settings import ExternalSettings, ModelSettings, SummarySettings
from tests.support.inputs.external_maps import (
    Z_EDGES,
    make_external_simulator,
    make_survey,
    sample_overdensities,
    write_cosmogrid,
    write_gower_street,
)

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
DELTA = sample_overdensities()
KAPPA = 0.02 * DELTA[:2]


def render_shells(delta, z_edges=Z_EDGES, params=PARAMS, **keys):
    return make_external_simulator({"delta": delta, "z_edges": z_edges}, **keys).maps(params, 0)


def render_convergence(kappa, **keys):
    return make_external_simulator(kappa, kind="convergence", **keys).maps({}, 0)


def test_built_in_convergence_gives_same_band_powers_on_every_footprint():
    survey, summaries = make_survey(nside=32, area_deg2=6000), {"power": {"edges": [6, 12, 20, 32]}}
    built_in = LensingSimulator(survey, ModelSettings(model="gaussian", patches=3), SummarySettings(**summaries))
    external = make_external_simulator(None, survey, summaries, kind="convergence", patches=3)
    expected, actual = [], []
    for seed in range(6):
        maps = built_in.maps(PARAMS, seed)
        external.source = lambda params, seed, kappa=maps["kappa"]: kappa
        expected.append([built_in.observe(shear) for shear in maps["shear"]])
        actual.append([external.observe(shear) for shear in external.maps({}, 0)["shear"]])
    # The built-in shear also has aliased power, which at this resolution is 2% and scatters.
    np.testing.assert_allclose(np.mean(actual, axis=0), np.mean(expected, axis=0), rtol=0.05)
    assert not np.allclose(actual[0][0], actual[0][1], rtol=0.05, atol=0)


def test_shear_of_convergence_matches_healpy():
    kappa = 0.02 * sample_overdensities(32, shell_count=2)
    shear = render_convergence(kappa, survey=make_survey(nside=32))["shear"][0, 1]
    _, e_modes, b_modes = healpy.map2alm([0 * kappa[1], -shear[0], -shear[1]], 64)
    ell = np.arange(4, 33)
    expected = healpy.anafast(kappa[1], lmax=64)[ell] * (ell + 2) * (ell - 1) / (ell * (ell + 1))
    np.testing.assert_allclose(healpy.alm2cl(e_modes)[ell], expected, rtol=0.01)
    assert (healpy.alm2cl(b_modes)[ell] < 1e-4 * expected).all()


def test_top_hat_shells_match_independent_born_sum():
    params, survey = {"omega_m": 0.25, "w": -0.8, "wa": 0.3, "dz2": 0.05}, make_survey()
    z = (np.arange(1800) + 0.5) / 1000
    cosmology = Flatw0waCDM(H0=100, Om0=0.25, w0=-0.8, wa=0.3)
    chi = cosmology.comoving_distance(z).value / 2997.92458
    n_of_z = np.array(
        [np.interp(z - shift, survey.z, n, 0, 0) for n, shift in zip(survey.n_of_z, (0, 0.05), strict=True)]
    )
    efficiency = n_of_z @ np.maximum(1 - chi / chi[:, None], 0) / 1000
    weights = (1.5 * 0.25 * (1 + z) * chi * efficiency * cosmology.inv_efunc(z) / 1000).reshape(2, 24, -1).sum(axis=2)
    expected, maps = weights @ DELTA, render_shells(DELTA, params=params)
    assert np.std(maps["kappa"] - expected) < 0.002 * expected.std()
    assert np.std(render_shells(DELTA)["kappa"] - expected) > 0.1 * expected.std()
    np.testing.assert_allclose(maps["shear"], render_convergence(expected)["shear"], atol=0.005 * expected.std())


def test_every_layout_gives_same_maps(tmp_path):
    counts = np.round(200 * (1 + sample_overdensities(32))).astype(np.uint16)
    fine = counts / counts.mean(axis=1, keepdims=True) - 1
    expected = render_shells([healpy.ud_grade(values, 16) for values in fine])["shear"]
    for index, values in enumerate(healpy.reorder(fine, r2n=True)):
        np.save(tmp_path / f"{index}.npy", values)
        healpy.write_map(tmp_path / f"{index}.fits", values, nest=True, dtype="f4")
    np.savez(tmp_path / "shells.npz", delta=fine, z_edges=Z_EDGES)
    outputs = [
        {"delta": iter(fine[::-1]), "z_edges": Z_EDGES[::-1]},
        {"delta": [f"{tmp_path}/{index}.npy[NESTED]" for index in range(24)], "z_edges": list(Z_EDGES)},
        {"delta": [tmp_path / f"{index}.fits" for index in range(24)], "z_edges": Z_EDGES},
        tmp_path / "shells.npz",
        write_gower_street(tmp_path / "run001", counts),
        str(write_cosmogrid(tmp_path / "compressed_shells.npz", counts)),
    ]
    for output in outputs:
        np.testing.assert_allclose(
            make_external_simulator(output).maps(PARAMS, 0)["shear"], expected, atol=1e-3 * expected.std()
        )
    (tmp_path / "run001/run.00020.lightcone.npy").unlink()
    with pytest.raises(SimulatorError, match=r"ends at z = 0\.45, and the next starts at 0\.525"):
        make_external_simulator(tmp_path / "run001").maps(PARAMS, 0)


@pytest.mark.parametrize("fast_ranges", [None, {"a_ia": (-3, 3)}])
def test_shells_are_streamed(fast_ranges):
    references, live_counts = [], []

    def generate_shells():
        for values in DELTA:
            live_counts.append(sum(reference() is not None for reference in references))
            references.append(weakref.ref(shell := values.copy()))
            yield shell

    render_shells(generate_shells(), fast_ranges=fast_ranges)
    assert len(live_counts) == 24 and max(live_counts) <= 2


def test_flat_patches_are_cut_from_healpix_convergence():
    theta, phi = healpy.pix2ang(64, np.arange(12 * 64**2))
    # The first patch is centred at this colatitude, on the meridian 0.
    centre = healpy.ang2vec(np.arccos(1 - np.radians(24) ** 2 / (4 * np.pi)), 0)
    kappa = 0.1 * np.exp(-(1 - healpy.ang2vec(theta, phi) @ centre) / np.radians(2.5) ** 2)
    survey = make_survey(pixels=24, pixel_arcmin=60)
    maps = render_convergence([kappa, kappa], survey=survey, summaries={"power": {"edges": [30, 90]}}, patches=2)
    assert maps["shear"].shape == (2, 2, 2, 24, 24)
    assert maps["kappa"][0, 11:13, 11:13].mean() == pytest.approx(0.095, rel=0.03)
    e_map, b_map = mass_maps(survey, maps["shear"][0])
    assert np.corrcoef(e_map.ravel(), maps["kappa"].ravel())[0, 1] > 0.98 and b_map.std() < 0.15 * e_map.std()


def test_flat_convergence_keeps_power_and_may_be_finer_and_larger():
    survey, summaries = make_survey(pixels=64, pixel_arcmin=4), {"power": {"edges": [250, 500, 900]}}
    built_in = LensingSimulator(survey, ModelSettings(model="gaussian"), SummarySettings(**summaries))
    field, rng, actual, expected = built_in.model.make_field(PARAMS), np.random.default_rng(0), [], []
    external = make_external_simulator(None, survey, summaries, kind="convergence")
    for kappa, shear in (patch for _ in range(12) for patch in zip(*field.sample_box(rng), strict=True)):
        external.source = lambda params, seed, kappa=kappa: kappa
        actual.append(external.observe(external.maps({}, 0)["shear"][0]))
        expected.append(built_in.observe(shear))
    np.testing.assert_allclose(np.mean(actual, axis=0), np.mean(expected, axis=0), rtol=0.03)

    fine = np.tile(np.kron(kappa, np.ones((2, 2))), 3)
    maps = render_convergence(fine, survey=survey, map_pixel_arcmin=2)
    assert maps["shear"].shape == (3, 2, 2, 64, 64)
    np.testing.assert_allclose(maps["kappa"], kappa, atol=1e-7)
    with pytest.raises(SimulatorError, match="128 × 384 pixels; expected the survey's 64 × 64"):
        render_convergence(fine, survey=survey)


@pytest.mark.parametrize(
    ("delta", "z_edges", "pattern"),
    [
        (1 + DELTA, Z_EDGES, "expected the overdensity"),
        (1e11 * DELTA, Z_EDGES, "expected the overdensity"),
        (healpy.reorder(DELTA, r2n=True), Z_EDGES, "smoother in NESTED order"),
        (DELTA[:, :768], Z_EDGES, "has nside 8; expected 16 or a multiple"),
        (DELTA[:, :1000], Z_EDGES, "expected a full-sky HEALPix map"),
        (np.where(DELTA > 0.1, healpy.UNSEEN, DELTA), Z_EDGES, "UNSEEN"),
        (DELTA[:8], Z_EDGES[:9], r"z = 0 to 0\.6, which omits .* of bin 2"),
        (DELTA[2:], Z_EDGES[2:], r"z = 0\.15 to 1\.8, which omits .* of bin 1"),
        (DELTA[:3], Z_EDGES[::8], "so thick"),
        (DELTA[1:], Z_EDGES, "23 maps, but 25 redshift edges"),
        (DELTA, Z_EDGES[:-1], "more than 23 maps"),
        (DELTA, 2000 * Z_EDGES, "expected redshifts, not distances"),
        (DELTA, np.roll(Z_EDGES, 1), "increasing or decreasing order"),
        (["absent.npy"] * 24, Z_EDGES, "absent.npy does not exist"),
    ],
)
def test_unsuitable_shells_are_refused(delta, z_edges, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        render_shells(delta, z_edges)


@pytest.mark.parametrize(
    ("kappa", "pattern"),
    [
        (KAPPA[0], "1 convergence map.*2 redshift bin"),
        (1 + KAPPA, "Correct its units"),
        (300 * KAPPA, "Correct its units"),
        (healpy.reorder(KAPPA, r2n=True), "smoother in NESTED order"),
        (np.zeros((2, 32, 32)), "expected a full-sky HEALPix map"),
        ({"delta": DELTA}, "expected real numbers"),
    ],
)
def test_unsuitable_convergence_is_refused(kappa, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        render_convergence(kappa)


@pytest.mark.parametrize(
    ("output", "params", "pattern"),
    [
        ("convergence", {"a_ia": 1}, 'a_ia needs output = "shells"'),
        ("convergence", {"m3": 0}, "m3 names no redshift bin"),
        ("shells", {"sigma_8": 0.8}, "omega_m is missing"),
        ("shells", PARAMS | {"w0": -0.9}, "w0 would not be applied.*rename it to w"),
        ("shells", PARAMS | {"A_IA": 1}, "rename it to a_ia"),
        ("shells", PARAMS | {"h": 70}, "h is 70"),
    ],
)
def test_parameters_that_would_be_misapplied_are_refused(output, params, pattern):
    settings = ExternalSettings(output=output)
    check_parameters(settings, {"omega_m": (0.1, 0.5), "ln_As": (2, 4), "m2": (0, 0)}, 2)
    with pytest.raises(SimulatorError, match=pattern):
        check_parameters(settings, {name: (value, value) for name, value in params.items()}, 2)
