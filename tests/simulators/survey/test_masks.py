import healpy
import healsparse
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.healpix import read_healpix
from lensloop.simulators.io.healpix_ordering import appears_nested
from lensloop.simulators.settings import ShearSettings, SurveySettings
from lensloop.simulators.survey import read_shear, read_survey
from lensloop.simulators.survey.masks import read_mask
from tests.support.inputs.mock_catalogues import SMAIL, grid_table, make_catalogue

NSIDE = 64
OBSERVED_PIXELS = healpy.query_disc(NSIDE, healpy.ang2vec(0, -30, lonlat=True), np.radians(8))
COVERAGE = np.zeros(12 * NSIDE**2)
COVERAGE[OBSERVED_PIXELS] = np.resize([1, 0.5, 0.25], len(OBSERVED_PIXELS))
AREA = COVERAGE.sum() * healpy.nside2pixarea(NSIDE, degrees=True)


def write_table(path, columns, **header):
    Table(columns, meta=header).write(path, format="fits")


def write_healsparse(path):
    sparse = healsparse.HealSparseMap.make_empty(4, NSIDE, np.float64)
    sparse[healpy.ring2nest(NSIDE, OBSERVED_PIXELS)] = COVERAGE[OBSERVED_PIXELS]
    sparse.write(str(path))


WRITERS = {
    "ring": lambda path: healpy.write_map(path, np.where(COVERAGE, COVERAGE, healpy.UNSEEN), dtype=np.float32),
    "nested": lambda path: healpy.write_map(
        path, healpy.reorder(np.where(COVERAGE, COVERAGE, np.nan), r2n=True), nest=True
    ),
    "partial": lambda path: healpy.write_map(path, np.where(COVERAGE, COVERAGE, healpy.UNSEEN), partial=True),
    "sdss": lambda path: write_table(
        path, {"HPIX": OBSERVED_PIXELS, "FRACGOOD": COVERAGE[OBSERVED_PIXELS]}, NSIDE=NSIDE, NEST=0
    ),
    "sparse": write_healsparse,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_all_layouts_give_same_mask_and_map(tmp_path, write):
    write(path := tmp_path / "mask.fits")
    mask = read_mask(path)
    assert mask.area_deg2 == pytest.approx(AREA)
    np.testing.assert_allclose(mask.resample_to_sphere(16), healpy.ud_grade(COVERAGE, 16))
    np.testing.assert_allclose(mask.resample_to_sphere(128), healpy.ud_grade(COVERAGE, 128))
    np.testing.assert_allclose(np.nan_to_num(read_healpix(path)), [COVERAGE])


def test_mask_column_is_selected_by_name(tmp_path):
    columns = {"PIXEL": OBSERVED_PIXELS, "DEPTH": 24 + COVERAGE[OBSERVED_PIXELS], "GOOD": COVERAGE[OBSERVED_PIXELS]}
    write_table(tmp_path / "a.fits", columns, NSIDE=NSIDE, ORDERING="RING")
    assert read_mask(tmp_path / "a.fits[good]", 0.5).resample_to_sphere(NSIDE).sum() == np.sum(COVERAGE == 1)
    for name, message_pattern in (
        ("a.fits", "name the mask's column"),
        ("a.fits[DEPTH]", "from 0 to 1"),
        ("a.fits[X]", "no column"),
    ):
        with pytest.raises(SimulatorError, match=message_pattern):
            read_mask(tmp_path / name)


@pytest.mark.parametrize(
    ("header", "message_pattern"),
    [
        ({}, "ORDERING"),
        ({"ORDERING": "RING", "COORDSYS": "G"}, "rotate"),
        ({"NEST": 1, "NSIDE": 16}, "indices outside"),
    ],
)
def test_header_with_unusable_pixelisation_is_rejected(tmp_path, header, message_pattern):
    write_table(
        tmp_path / "a.fits", {"PIXEL": OBSERVED_PIXELS, "T": COVERAGE[OBSERVED_PIXELS]}, **{"NSIDE": NSIDE} | header
    )
    with pytest.raises(SimulatorError, match=message_pattern):
        read_mask(tmp_path / "a.fits")


def test_polygon_across_ra_zero_has_expected_area(tmp_path, monkeypatch):
    monkeypatch.setattr("lensloop.simulators.survey.masks._MAX_POLYGON_PIXELS", 2**18)
    (tmp_path / "octant.txt").write_text("RA DEC\n315 0\n45 0\n0 90\n")
    assert read_mask(tmp_path / "octant.txt").area_deg2 == pytest.approx(41253 / 8, rel=0.01)


@pytest.mark.parametrize("grid_keys", [{"nside": 32}, {"pixel_arcmin": 20}])
def test_mock_survey_counts_follow_mask_area(tmp_path, grid_keys):
    np.save(tmp_path / "mask.npy", COVERAGE)
    settings = SurveySettings(mask="mask.npy", galaxies_per_arcmin2=2, shape_noise=0.3, smail=SMAIL, **grid_keys)
    assert read_survey(settings, tmp_path).counts.sum() == pytest.approx(2 * 3600 * AREA, rel=0.025)


def test_mask_drops_galaxies_and_requires_overlap(tmp_path):
    np.save(tmp_path / "mask.npy", COVERAGE)
    table, survey = make_catalogue(width=16), {"nside": NSIDE, "mask": "mask.npy"}
    inside = COVERAGE[healpy.ang2pix(NSIDE, table["RA"], table["DEC"], lonlat=True)] > 0
    assert grid_table(tmp_path, table, survey).metadata["rows"]["masked"] == np.sum(~inside) > 0
    np.save(tmp_path / "counts.npy", COVERAGE)
    np.save(tmp_path / "mask.npy", COVERAGE[::-1])
    with pytest.raises(SimulatorError, match="excludes"):
        grid_table(tmp_path, table, survey)
    with pytest.raises(SimulatorError, match="excludes"):
        read_survey(SurveySettings(counts="counts.npy", mask="mask.npy", shape_noise=0.3, smail=SMAIL), tmp_path)


def read_counts_file(directory, name, **overrides):
    return read_survey(SurveySettings(counts=name, shape_noise=0.3, smail=SMAIL, **overrides), directory)


def test_round_off_around_zero_is_masked(tmp_path):
    round_off = np.random.default_rng(0).normal(0, 1e-9, len(COVERAGE))
    np.save(tmp_path / "map.npy", COVERAGE + round_off)
    np.testing.assert_array_equal(read_mask(tmp_path / "map.npy").resample_to_sphere(NSIDE) > 0, COVERAGE > 0)
    np.testing.assert_array_equal(read_counts_file(tmp_path, "map.npy").footprint[0], COVERAGE > 0)
    np.save(tmp_path / "map.npy", COVERAGE - 0.01)
    with pytest.raises(SimulatorError, match="from 0 to 1"):
        read_mask(tmp_path / "map.npy")


def test_nested_array_is_rejected_until_declared(tmp_path):
    shear = np.random.default_rng(0).normal(0, 0.3, (2, len(COVERAGE))) * (COVERAGE > 0)
    for name, values in {"map": COVERAGE, "g1": shear[0], "g2": shear[1]}.items():
        np.save(tmp_path / name, healpy.reorder(values, r2n=True))
    survey = read_counts_file(tmp_path, "map.npy[NESTED]")
    np.testing.assert_array_equal(survey.counts, [COVERAGE])
    np.testing.assert_array_equal(read_mask(tmp_path / "map.npy[nested]").resample_to_sphere(NSIDE), COVERAGE)
    declared = ShearSettings(shear=["g1.npy[NESTED]", "g2.npy[NESTED]"])
    np.testing.assert_array_equal(read_shear(declared, survey, tmp_path), [shear])
    assert read_mask(tmp_path / "map.npy[RING]").area_deg2 == pytest.approx(AREA)
    for read_undeclared in (
        lambda: read_mask(tmp_path / "map.npy"),
        lambda: read_counts_file(tmp_path, "map.npy"),
        lambda: read_shear(ShearSettings(shear=["g1.npy", "g2.npy"]), survey, tmp_path),
    ):
        with pytest.raises(SimulatorError, match=r"\.npy\[NESTED\]"):
            read_undeclared()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(0, 360), st.floats(-90, 90), st.floats(6, 80), st.sampled_from([0, 0.2]))
def test_ordering_of_disc_with_holes_is_detected(ra, dec, radius, hole_fraction):
    mask = np.zeros(12 * NSIDE**2)
    mask[healpy.query_disc(NSIDE, healpy.ang2vec(ra, dec, lonlat=True), np.radians(radius))] = 1
    mask *= np.random.default_rng(0).random(len(mask)) >= hole_fraction
    assert not appears_nested(mask)
    assert appears_nested(healpy.reorder(mask, r2n=True))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.floats(-80, 80), st.floats(0.5, 40), st.floats(10, 400), st.booleans(), st.sampled_from([0, 0.2]))
def test_ring_stripes_and_bands_do_not_appear_nested(centre, half_height, width, is_inverted, hole_fraction):
    ra, dec = healpy.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
    mask = ((abs(dec - centre) < half_height) & (ra < width)) ^ is_inverted
    assert not appears_nested(mask * (np.random.default_rng(0).random(len(mask)) >= hole_fraction) * 1.0)


@pytest.mark.parametrize(
    ("unit", "scale"), [("%", 100), ("arcmin-2", 1 / healpy.nside2resol(NSIDE, arcmin=True) ** 2), ("unknown", 1)]
)
def test_healpix_unit_and_null_value_are_applied(tmp_path, unit, scale):
    values = np.where(COVERAGE, scale * COVERAGE, 9999.9)
    healpy.write_map(tmp_path / "a.fits", values, dtype=np.float32, column_units=unit, coord="C")
    fits.setval(tmp_path / "a.fits", "BAD_DATA", value=9999.9, ext=1)
    np.testing.assert_allclose(read_counts_file(tmp_path, "a.fits").counts, [COVERAGE], rtol=1e-6)


@pytest.mark.parametrize("frame", ["G", "E"])
def test_counts_and_shear_in_other_frames_are_rejected(tmp_path, frame):
    healpy.write_map(tmp_path / "a.fits", COVERAGE, coord=frame, dtype=float)
    np.save(tmp_path / "counts.npy", COVERAGE)
    with pytest.raises(SimulatorError, match=f"survey.counts: .*COORDSYS = {frame}"):
        read_counts_file(tmp_path, "a.fits")
    with pytest.raises(SimulatorError, match=f"observation.shear: .*COORDSYS = {frame}"):
        read_shear(ShearSettings(shear=["counts.npy", "a.fits"]), read_counts_file(tmp_path, "counts.npy"), tmp_path)


def test_image_header_gives_unit_null_value_and_pixel_size(tmp_path):
    header = {"BUNIT": "gal/arcmin^2", "BLANK": 999, "CTYPE2": "DEC--TAN", "CDELT2": 3 / 60}
    fits.writeto(tmp_path / "a.fits", np.where(np.eye(8), 999, 2).astype("i2"), fits.Header(header))
    np.testing.assert_allclose(read_counts_file(tmp_path, "a.fits", pixel_arcmin=3).counts, [18 * (1 - np.eye(8))])
    with pytest.raises(SimulatorError, match="pixels of 3 arcmin"):
        read_counts_file(tmp_path, "a.fits", pixel_arcmin=4)


def test_polygon_header_gives_column_order_unit_and_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("lensloop.simulators.survey.masks._MAX_POLYGON_PIXELS", 2**16)
    vertices = np.radians([[10, 40], [10, 50], [12, 50], [12, 40]])
    np.savetxt(path := tmp_path / "a.txt", vertices, header="dec[rad] ra[rad]")
    assert read_mask(path).get_coverage(np.array([45.0, 11.0]), np.array([11.0, 45.0])).tolist() == [1, 0]
    np.savetxt(path, vertices, header="GLAT GLON")
    with pytest.raises(SimulatorError, match="rotate"):
        read_mask(path)
