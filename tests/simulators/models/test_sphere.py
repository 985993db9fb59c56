import dataclasses
import pickle

import healpy
import numpy as np
import pytest
from astropy.io import fits

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.lensing import LensingSimulator
from lensloop.simulators.models.shells.layout import apply_placement
from lensloop.simulators.models.shells.lognormal import sample_random_shells
from lensloop.simulators.models.shells.size import compute_sky_size
from lensloop.simulators.models.shells.views import FootprintView, PatchView, compute_aliased_power
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import ModelSettings, ShearSettings, SummarySettings, SurveySettings
from lensloop.simulators.summaries.peaks import SpherePeakFinder
from lensloop.simulators.survey import Survey, read_shear, read_survey

PARAMS = {"omega_m": 0.3, "sigma_8": 0.8}
SURVEY_KEYS = {"shape_noise": 0.3, "smail": [{"z0": 0.3}, {"z0": 0.6}]}


def make_survey(**values):
    return read_survey(SurveySettings(**SURVEY_KEYS | {"galaxies_per_arcmin2": 2} | values), ".")


def compute_cross_spectrum(first, second):
    return healpy.alm2cl(first.astype(complex), second.astype(complex))


def make_halo_alm(rings, centre, width):
    """Return the a_ℓm of a Gaussian profile with unit amplitude."""
    return rings.analyse_scalar(np.exp((centre @ rings.compute_directions() - 1) / width**2).astype(np.float32))


def test_pixel_window_matches_ud_grade():
    fine, coarse = sphere.Rings.from_cap(256), sphere.Rings.from_cap(32)
    alm = sphere.sample_white_alm(64, np.random.default_rng(0))
    averaged = healpy.ud_grade(fine.synthesise_scalar(healpy.resize_alm(alm, 64, 64, 512, 512)), 32)
    actual = compute_cross_spectrum(coarse.analyse_scalar(averaged), alm) / compute_cross_spectrum(alm, alm)
    np.testing.assert_allclose(actual[2:], sphere.compute_pixel_window(32)[2:], atol=0.008)
    assert actual[-1] < 0.85


def test_aliased_power_matches_ud_grade():
    def compute_power_law(ell):
        return (ell[None] + 5.0) ** -1.2

    fine, coarse, ell = sphere.Rings.from_cap(256), sphere.Rings.from_cap(32), np.arange(513)
    alm = sphere.sample_white_alm(512, np.random.default_rng(0)) * sphere.expand_to_alm(
        compute_power_law(ell)[0] ** 0.5 * (ell > 64)
    )
    e = coarse.analyse_shear(healpy.ud_grade(fine.synthesise_shear(alm), 32).astype(np.float32), with_b=False)[0]
    assert compute_cross_spectrum(e, e)[30:49].sum() / compute_aliased_power(32, compute_power_law)[
        0, 30:49
    ].sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("grid", [sphere.Rings.from_cap, sphere.Rings.from_gauss_legendre])
def test_analysis_inverts_synthesis(grid):
    alm = sphere.sample_white_alm(64, np.random.default_rng(0))
    assert np.std(grid(32).analyse_scalar(grid(32).synthesise_scalar(alm)) - alm) < 0.01
    cap = grid(32, 2.0 if grid == sphere.Rings.from_cap else [(0, 2.0)])
    assert np.std(cap.analyse_scalar(cap.synthesise_scalar(alm)) - alm) > 0.3, "a cap is not the sphere"


def test_shear_is_tangential_with_x_along_ra_and_y_along_dec():
    rings = sphere.Rings.from_cap(64)
    shear = rings.synthesise_shear(make_halo_alm(rings, healpy.ang2vec(40, 10, lonlat=True), 0.05))
    east, north, north_east = (shear[:, healpy.ang2pix(64, *at, lonlat=True)] for at in ((46, 10), (40, 16), (44, 14)))
    assert east[0] < -0.1 and north[0] > 0.1 and north_east[1] < -0.1


def test_kaiser_squires_recovers_convergence_unless_e2_is_negated():
    survey, rings = make_survey(nside=32), sphere.Rings.from_cap(32)
    alm = sphere.sample_white_alm(64, np.random.default_rng(1)) * sphere.expand_to_alm(
        np.r_[0, 0, np.ones(46), np.zeros(17)]
    )
    kappa, shear = rings.synthesise_scalar(alm), np.array([rings.synthesise_shear(alm)] * 2)
    e, b = mass_maps(survey, shear)
    assert np.std(e - kappa) < 0.01 * kappa.std() and b.std() < 0.01 * kappa.std()
    assert mass_maps(survey, shear * [[1], [-1]])[1].std() > 0.5 * kappa.std()


@pytest.mark.parametrize("model", ["gaussian", "lognormal"])
def test_full_sky_pseudo_spectra_match_limber(model):
    survey, edges, params = make_survey(nside=64), [40, 70, 96], PARAMS | {"a_ia": 1.0}
    simulator = LensingSimulator(survey, ModelSettings(model=model), SummarySettings(power={"edges": edges}))
    actual = np.mean([simulator.observe(simulator.maps(params, seed)["shear"][0]) for seed in range(4)], axis=0)

    def compute_expected_power(params):
        ell = np.arange(129)
        weighted = (
            LineOfSight(params, survey.z, survey.n_of_z).compute_spectra(128)(ell)
            * sphere.compute_pixel_window(64) ** 2
        )
        return (np.add.reduceat(weighted * (2 * ell + 1), edges, axis=1)[:, :-1] / np.diff(np.square(edges))).ravel()

    np.testing.assert_allclose(actual, compute_expected_power(params), rtol=0.05)
    assert not np.allclose(actual, compute_expected_power(PARAMS), rtol=0.1, atol=0)


def test_lognormal_shells_have_target_spectra_and_positive_density():
    rings, ell = sphere.Rings.from_gauss_legendre(32), np.arange(65)
    auto = np.array([3e-3, 2e-3, 1e-3])[:, None] / (1 + ell / 8)
    cross, rng = 0.3 * auto[1:], np.random.default_rng(0)
    maps = np.array([[delta for _, delta in sample_random_shells(rings, auto, cross, 1.0, rng)] for _ in range(20)])
    assert maps.min() > -1 and (maps**3).mean() > 0.3 * maps.std() ** 3
    alms = [[rings.analyse_scalar(delta) for delta in sky] for sky in maps]
    for i, j, target_spectrum in ((0, 0, auto[0]), (2, 2, auto[2]), (1, 2, cross[1]), (0, 2, 0)):
        error = (np.mean([compute_cross_spectrum(a[i], a[j]) for a in alms], axis=0) - target_spectrum) / np.sqrt(
            auto[i] * auto[j]
        )
        assert abs(error[10:50].mean()) < 0.03


def test_masked_survey_has_expected_noise_power():
    survey = make_survey(nside=32, area_deg2=8000)
    assert survey.footprint[0].mean() * 41253 == pytest.approx(8000, rel=1e-3)
    simulator = LensingSimulator(survey, ModelSettings(realisations=100), SummarySettings(power={"edges": [10, 48]}))
    power = simulator.summarise({"shear": np.zeros((1, 2, 2, 12288))}, PARAMS, 0).mean(axis=0)
    np.testing.assert_allclose(power / (0.3**2 * survey.pixel**2 / survey.counts.max()), [1, 0, 1], atol=0.03)


def test_peaks_match_healpy_neighbour_search():
    values = np.random.default_rng(0).standard_normal(3072)
    inside = np.arange(3072) % 1000 < 700
    neighbours = healpy.get_all_neighbours(16, np.arange(3072))
    expected = values[inside & (values > np.where(neighbours < 0, -np.inf, values[neighbours]).max(axis=0))]
    np.testing.assert_array_equal(SpherePeakFinder(np.ones(3072, bool))(values, inside), expected)
    np.testing.assert_array_equal(SpherePeakFinder(inside)(values, inside), expected)


def test_footprints_cover_separate_sky_regions():
    rings, centre = sphere.Rings.from_cap(16), healpy.ang2vec(70, -30, lonlat=True)
    inside = centre @ rings.compute_directions() > np.cos(0.5)
    survey = dataclasses.replace(make_survey(nside=16), counts=np.array([inside, inside], float))
    view = FootprintView(survey, compute_sky_size(survey, ModelSettings(), 4, np.ones(2)))
    mean_directions = np.array(
        [
            view.synthesise_scalar(rings.analyse_scalar(axis))[:, inside].mean(axis=1)
            for axis in rings.compute_directions()
        ]
    ).T
    np.testing.assert_allclose(mean_directions[0], 0.94 * centre, atol=0.02)
    assert (mean_directions @ mean_directions.T)[np.triu_indices(4, 1)].max() < 0.55


def test_gnomonic_patch_shear_uses_patch_axes():
    """Around a halo at a patch's centre the shear is tangential in that patch's x and y, even over the pole."""
    survey = make_survey(pixels=(31, 41), pixel_arcmin=45)
    size = compute_sky_size(survey, ModelSettings(), 3, np.array([90.0]))
    view, rings = PatchView(survey, size), sphere.Rings.from_cap(size.nside)
    y, x = np.mgrid[-15:16, -20:21]
    for patch, centre in enumerate(size.centres):
        alm = make_halo_alm(rings, healpy.ang2vec(*centre), 0.05)
        assert view.synthesise_scalar(alm)[patch, 15, 20] == pytest.approx(1, abs=0.02)
        first, second = view.synthesise_shear(alm)[patch]
        rotated = ((first + 1j * second) * np.exp(-2j * np.arctan2(y, x)))[np.hypot(x, y) > 3]
        assert rotated.real.max() < 0 and np.abs(rotated.imag).max() < 1e-3


def test_spherical_simulation_has_expected_shapes_after_serialisation():
    survey = make_survey(nside=16, area_deg2=5000)
    restored = Survey.from_arrays({name: values for name, (_, values) in survey.to_arrays().items()})
    assert survey.to_arrays()["counts"][0] == ("bin", "pixel") and restored.nside == 16
    simulator = LensingSimulator(restored, ModelSettings(), SummarySettings(use=["power", "peaks"]))
    maps = simulator.maps(PARAMS, 2)
    assert maps["kappa"].shape == (2, 3072) and maps["shear"].shape == (4, 2, 2, 3072) and maps["kappa"].all()
    rows = simulator.summarise(maps, PARAMS, 2)
    assert rows.shape == (4, len(simulator.feature_names))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(simulator))(PARAMS, 2), rows)


def test_healpix_file_orderings_give_identical_survey(tmp_path):
    counts = np.where(np.arange(3072) % 7 > 2, np.arange(3072.0), 0)
    unseen = np.where(counts, counts, healpy.UNSEEN)
    np.save(tmp_path / "plain.npy", np.where(counts, counts, np.nan))
    healpy.write_map(tmp_path / "nested.fits", healpy.reorder(unseen, r2n=True), nest=True, dtype=np.float32)
    healpy.write_map(tmp_path / "partial.fits", unseen, partial=True, dtype=float)
    healpy.write_map(tmp_path / "two.fits", [counts, unseen], dtype=float)
    for names in (["plain.npy", "nested.fits"], ["partial.fits"] * 2, "two.fits"):
        survey = read_survey(SurveySettings(counts=names, **SURVEY_KEYS), tmp_path)
        np.testing.assert_array_equal(survey.counts, [counts, counts])

    shear = np.random.default_rng(0).normal(0, 0.1, (2, 2, 3072)) * (counts > 0)
    healpy.write_map(tmp_path / "g1.fits", np.where(counts, shear[:, 0], healpy.UNSEEN), dtype=float)
    np.save(tmp_path / "g2.npy", shear[:, 1])
    files = ShearSettings(shear=["g1.fits", "g2.npy"])
    np.testing.assert_array_equal(read_shear(files, survey, tmp_path), shear)
    with pytest.raises(SimulatorError, match=r"g1.fits has .* NaN at pixel 0"):
        read_shear(files, make_survey(nside=16), tmp_path)
    with pytest.raises(SimulatorError, match="pixel_arcmin is for flat patches"):
        read_survey(SurveySettings(counts="two.fits", pixel_arcmin=3, **SURVEY_KEYS), tmp_path)
    fits.delval(tmp_path / "two.fits", "ORDERING", ext=1)
    with pytest.raises(SimulatorError, match="no ORDERING"):
        read_survey(SurveySettings(counts="two.fits", **SURVEY_KEYS), tmp_path)


@pytest.mark.parametrize(
    ("summaries", "pattern"),
    [({"power": {"ell_max": 60}}, "up to 48"), ({"use": "peaks", "peaks": {"smoothing_arcmin": 100}}, "above 143")],
)
def test_unresolved_summaries_are_rejected(summaries, pattern):
    with pytest.raises(SimulatorError, match=pattern):
        LensingSimulator(make_survey(nside=32), ModelSettings(), SummarySettings(**summaries))


@pytest.mark.parametrize(("colatitude", "patch_count", "band_count"), [(2.1, 3, 1), (3.1, 2, 2)])
def test_skipped_rings_leave_footprints_shear_unchanged(colatitude, patch_count, band_count):
    survey, direction = make_survey(nside=64), healpy.ang2vec(colatitude, 1.0)
    survey.counts[:] *= np.transpose(healpy.pix2vec(64, np.arange(49152))) @ direction > 0.97
    simulator = LensingSimulator(survey, ModelSettings(patches=patch_count, shells=6), SummarySettings())
    assert len(simulator.size.layout.bands) == band_count and simulator.model.rings.pixel_count < 0.4 * 49152
    actual = simulator.maps(PARAMS, 0)["shear"][..., survey.footprint[0]]

    def compute_errors(*band):
        simulator.model.rings = sphere.Rings.from_gauss_legendre(64, [band])
        shear = simulator.maps(PARAMS, 0)["shear"][..., survey.footprint[0]]
        return np.std(shear - actual, axis=(1, 2, 3)) / actual.std()

    assert (compute_errors(0, np.pi) < 0.01).all() and (compute_errors(1.5, 1.6) > 0.03).all()
    assert abs(np.corrcoef(actual[0].ravel(), actual[1].ravel())[0, 1]) < 0.3
    assert LensingSimulator(survey, ModelSettings(full_sky=True), SummarySettings()).size.layout is None


def test_placement_is_a_rotation():
    alm = sphere.sample_white_alm(16, np.random.default_rng(0))
    for is_flipped in (False, True):
        expected = alm.astype(complex)
        healpy.rotate_alm(expected, 0, np.pi * is_flipped, 0.7)
        np.testing.assert_allclose(apply_placement(alm, 16, is_flipped, 0.7), expected, atol=1e-5)
