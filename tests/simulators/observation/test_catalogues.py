import gzip
import tracemalloc

import h5py
import healpy
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table, vstack
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io import tables
from lensloop.simulators.kaiser_squires import mass_maps
from lensloop.simulators.observation.catalogues.gridding import compute_ring_pixels
from lensloop.simulators.survey import Survey
from lensloop.simulators.survey.noise import ShapeNoise
from tests.support.inputs.mock_catalogues import (
    assert_same_maps,
    compute_halo_shear,
    grid_table,
    make_catalogue,
    replace_columns,
)

TABLE = make_catalogue(1500)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return grid_table(tmp_path_factory.mktemp("reference"), TABLE)


def write_hdf5_group(path):
    with h5py.File(path, "w") as file:
        file["mask/index"] = np.arange(3)
        for name in TABLE.colnames:
            file[f"catalog/unsheared/{name.lower()}"] = TABLE[name]


def write_second_fits_extension(path):
    scaled = fits.table_to_hdu(replace_columns(TABLE, WEIGHT=(TABLE["WEIGHT"] - 3) / 2, NAME=["a"] * len(TABLE)))
    scaled.header.update(TSCAL5=2, TZERO5=3)
    fits.HDUList([fits.PrimaryHDU(), fits.table_to_hdu(Table({"KEY": [1]})), scaled]).writeto(path)


def write_text_catalogue(path, delimiter, preamble="", decimal="."):
    rows = (delimiter.join(["tile A"[:: 1 + 4 * (delimiter == " ")], *(repr(float(v)) for v in row)]) for row in TABLE)
    header = delimiter.join(["Tile", "Ra", "dec", "e_1", "e_2", "W"])
    text = preamble + header + "\r\n" + "\r\n\r\n".join(rows).replace(".", decimal)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode("utf-8-sig"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.fits.gz", TABLE.write),
        ("a.cat", write_second_fits_extension),
        ("a.parquet", lambda path: TABLE.to_pandas().to_parquet(path, row_group_size=400)),
        ("records.h5", lambda path: TABLE.write(path, path="data")),
        ("group.h5", write_hdf5_group),
        ("a.ecsv", TABLE.write),
        ("a.csv", lambda path: write_text_catalogue(path, ",", "Shapes, release 2\n\n")),
        ("a.txt.gz", lambda path: write_text_catalogue(path, " ", "# RA and DEC are in degrees\n# ")),
        ("a.tsv", lambda path: write_text_catalogue(path, "\t")),
        ("excel.csv", lambda path: write_text_catalogue(path, ";", decimal=",")),
    ],
)
def test_all_formats_give_same_maps(tmp_path, reference, monkeypatch, name, write):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 700)
    write(tmp_path / name)
    assert_same_maps(grid_table(tmp_path, catalogue=name), reference)


def test_named_columns_in_multiple_files_are_concatenated(tmp_path, reference):
    table = replace_columns(
        TABLE, RA=np.radians(TABLE["RA"]), DEC=np.radians(TABLE["DEC"]), E2=None, other=-TABLE["E2"]
    )
    table[:600].write(tmp_path / "a.fits")
    table[600:].write(tmp_path / "b.csv")
    observation = {"columns": {"e2": "OTHER"}, "flip_e2": True, "radians": True}
    assert_same_maps(grid_table(tmp_path, catalogue=["a.fits", "b.csv"], **observation), reference)


def test_response_and_additive_bias_are_corrected(tmp_path, reference):
    c1 = np.linspace(-0.1, 0.1, len(TABLE))
    table = replace_columns(
        TABLE, E1=0.66 * TABLE["E1"] + c1, E2=0.66 * TABLE["E2"] + 0.02, C1=c1, R11=0.5 + 0 * c1, R22=0.7 + 0 * c1
    )
    gridded = grid_table(tmp_path, replace_columns(table, m=0 * c1 - 0.45), additive_bias=[0, 0.02], response=2)
    assert_same_maps(gridded, reference)
    assert gridded.metadata["response"] == pytest.approx([0.66])


def test_invalid_and_unselected_rows_are_counted_and_dropped(tmp_path, reference):
    invalid_rows = replace_columns(
        TABLE[:5], E1=[np.nan, -9999, 0.1, 0.1, 0.1], WEIGHT=[1, 1, 0, -99, 1], FLAGS=[0, 0, 0, 0, 4]
    )
    gridded = grid_table(
        tmp_path,
        vstack([invalid_rows, replace_columns(TABLE, FLAGS=np.zeros(len(TABLE), int))]),
        cuts={"flags": [0, 0]},
    )
    assert_same_maps(gridded, reference)
    assert gridded.metadata["rows"] == {"rows": 1505, "unselected": 2, "missing": 3, "used": 1500}


def test_binning_by_redshift_label_and_file_agree(tmp_path):
    z = np.resize(np.float32([0.1, 0.3, 0.31, 0.5, 0.9]), len(TABLE))
    label = np.resize([-1, 1, 2, 2, -1], len(TABLE))
    by_z = grid_table(tmp_path, replace_columns(TABLE, Z_B=z), bin_count=2, z_edges=[0.1, 0.3, 0.5])
    assert_same_maps(grid_table(tmp_path, replace_columns(TABLE, zbin=label), bin_count=2), by_z)
    assert_same_maps(grid_table(tmp_path, replace_columns(TABLE, zbin=-label), bin_count=2, bin_labels=[-1, -2]), by_z)
    for index in (1, 2):
        TABLE[label == index].write(tmp_path / f"{index}.fits")
    assert_same_maps(grid_table(tmp_path, bin_count=2, catalogue=["1.fits", "2.fits"]), by_z)


@pytest.mark.parametrize(
    ("columns", "observation", "message_pattern"),
    [
        ({"E1": None}, {}, "no column for e1"),
        ({"E1": None, "g1": TABLE["E1"], "gamma1": TABLE["E1"]}, {}, "any of g1, gamma1"),
        ({"WEIGHT": None, "my_weight": TABLE["WEIGHT"]}, {}, "may be the weight"),
        ({"E1": 3 * TABLE["E1"], "E2": 4 * TABLE["E2"]}, {}, "rms ellipticity"),
        ({"E1": TABLE["E1"] / 100, "E2": TABLE["E2"] / 100}, {}, "rms ellipticity"),
        ({"E1": np.hypot(TABLE["E1"], TABLE["E2"])}, {}, "mean ellipticity"),
        ({"E1": TABLE["E1"] / 3}, {}, "variance imbalance"),
        ({"E1": 100 * TABLE["E1"]}, {}, "ellipticity above 10"),
        ({"m": TABLE["WEIGHT"] + 20}, {}, "mean response"),
        ({"RA": TABLE["DEC"], "DEC": TABLE["RA"]}, {}, "a DEC of"),
        ({"RA": TABLE["DEC"] / 1000, "DEC": TABLE["WEIGHT"] / 1000}, {"survey": {"pixel_arcmin": 0.1}}, "radians"),
        ({"RA": 100 * TABLE["WEIGHT"]}, {}, "set survey.nside"),
        ({"E1": ["x"] * len(TABLE)}, {}, "one number per row"),
        ({}, {"bin_count": 2}, "z_edges"),
        ({"bin": np.arange(len(TABLE)) % 3}, {"bin_count": 2}, "labels 0, 1, 2"),
        ({}, {"survey": {"shape_noise": 0.35}}, "catalogue gives"),
        ({}, {"cuts": {"WEIGHT": [5, 6]}}, "no galaxy"),
    ],
)
def test_invalid_catalogue_error_names_cause(tmp_path, columns, observation, message_pattern):
    with pytest.raises(SimulatorError, match=message_pattern):
        grid_table(tmp_path, replace_columns(TABLE, **columns), **observation)


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [
        (b"1 2 0.1 0.1\n", "no header"),
        (b"RA DEC E1 E2\n", "no (row|numbers)"),
        (b"RA DEC E1 E2\n1 2 0.1 0.1\n1 0.1 0.1\n", "line 3"),
        (b"RA,DEC,E1,E2\n1,2,0.1,oops\n", "oops"),
        ("RA DEC E1 E2\n".encode("utf-16-le"), "UTF-8"),
        (b"PAR1 and no more", "Parquet"),
    ],
)
def test_malformed_file_error_names_cause(tmp_path, content, message_pattern):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(SimulatorError, match=message_pattern):
        grid_table(tmp_path, catalogue="a")


def test_truncated_fits_is_rejected(tmp_path):
    TABLE.write(path := tmp_path / "galaxies.fits")
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(SimulatorError, match="ends before"):
        grid_table(tmp_path)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 4096), st.integers(0, 2**32))
def test_ring_pixels_match_healpy(nside, seed):
    ra, z = np.random.default_rng(seed).uniform([-360, -1], [720, 1], (2000, 2)).T
    dec = np.degrees(np.arcsin(z))
    np.testing.assert_array_equal(compute_ring_pixels(nside, ra, dec), healpy.ang2pix(nside, ra, dec, lonlat=True))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 64), st.floats(-720, 720), st.floats(-90, 90))
def test_ring_pixel_is_in_range_for_any_position(nside, ra, dec):
    assert 0 <= compute_ring_pixels(nside, np.array([ra]), np.array([dec]))[0] < 12 * nside**2


@pytest.mark.parametrize("survey", [{"pixel_arcmin": 30}, {"nside": 128}])
@pytest.mark.parametrize("centre", [(0, -30), (200, 72)])
def test_circular_halo_gives_e_mode_peak(tmp_path, survey, centre):
    """Far north, a patch's axes rotate by tens of degrees against RA and DEC."""
    table = make_catalogue(30_000, centre, width=16, noise=0.035)
    shear = compute_halo_shear(
        table["RA"], table["DEC"], (centre[0] + 3 / np.cos(np.radians(centre[1])), centre[1]), 1, 0.3
    )
    table["E1"] += shear.real
    table["E2"] += shear.imag
    gridded = grid_table(tmp_path, table, survey)
    e, b = (values[gridded.survey.footprint] for values in mass_maps(gridded.survey, gridded.shear, 30))
    assert e.max() == pytest.approx(0.3 / 1.27, rel=0.12)
    assert abs(b).max() < 0.06 * e.max()


def test_noise_moments_match_random_rotation(tmp_path):
    table, rng = make_catalogue(500), np.random.default_rng(1)
    gridded = grid_table(tmp_path, table, {"nside": 256})
    pixels = np.unique(healpy.ang2pix(256, table["RA"], table["DEC"], lonlat=True), return_inverse=True)[1]
    weight_matrix = np.equal.outer(pixels, np.arange(pixels.max() + 1)) * np.array(table["WEIGHT"])[:, None]
    rotated = np.array(table["E1"] + 1j * table["E2"]) * np.exp(2j * np.pi * rng.random((8000, len(table))))
    expected = (rotated @ (weight_matrix / weight_matrix.sum(0))).real
    noise = ShapeNoise(Survey.from_arrays({name: values for name, (_, values) in gridded.survey.to_arrays().items()}))
    sampled = np.array([noise.sample_values(rng) for _ in range(len(expected))]).reshape(len(expected), 2, -1)[:, 1]
    np.testing.assert_allclose(sampled.var(0), expected.var(0), rtol=0.1)
    kurtosis, expected_kurtosis = (np.mean((x / x.std(0)) ** 4) for x in (sampled, expected))
    assert kurtosis == pytest.approx(expected_kurtosis, abs=0.04)
    assert expected_kurtosis < 2.85  # Negative control: Gaussian noise has a kurtosis of 3.


def test_peak_memory_is_independent_of_row_count(tmp_path):
    def measure_peak_memory(count):
        make_catalogue(count).write(tmp_path / "galaxies.fits", overwrite=True)
        tracemalloc.start()
        grid_table(tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    grid_table(tmp_path, TABLE)
    assert measure_peak_memory(700_000) < 1.2 * measure_peak_memory(70_000)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.fits", {}), ("a.ecsv", {}), ("a.parquet", {}), ("a.h5", {"path": "data", "serialize_meta": True})],
)
def test_declared_units_masks_and_frame_are_applied(tmp_path, reference, name, options):
    table = Table(vstack([TABLE, make_catalogue(3, seed=1)]), masked=True)
    table["E2"].mask[-3:] = True
    for column, unit, scale in (("RA", "rad", np.pi / 180), ("DEC", "arcmin", 60), ("E1", "%", 100)):
        table[column] = scale * table[column]
        table[column].unit = unit
    table.write(tmp_path / name, **options)
    assert_same_maps(grid_table(tmp_path, catalogue=name), reference)
    table.meta["COORDSYS"] = "GALACTIC"
    table.write(tmp_path / name, overwrite=True, **options)
    with pytest.raises(SimulatorError, match="GALACTIC"):
        grid_table(tmp_path, catalogue=name)


@pytest.mark.parametrize(
    "header",
    [
        "RA[h],DEC[rad],E1,E2,W",
        "RA,DEC,E1,E2,W\nhour,rad,-,-,-",
        "#   1 ALPHA_J2000 Right ascension [h]\n#   2 DELTA_J2000 Declination [rad]\n#   3 E1\n#   4 E2\n#   5 W",
    ],
)
def test_text_header_units_are_applied(tmp_path, reference, header):
    rows = np.array(TABLE.as_array().tolist()) * [1 / 15, np.pi / 180, 1, 1, 1]
    np.savetxt(tmp_path / "a.csv", rows, delimiter=",", header=header, comments="")
    assert_same_maps(grid_table(tmp_path, catalogue="a.csv"), reference)


def test_unknown_angle_unit_is_rejected(tmp_path):
    table = TABLE.copy()
    table["RA"].unit = "pix"
    with pytest.raises(SimulatorError, match="RA has the unit 'pix'"):
        grid_table(tmp_path, table)


@pytest.mark.parametrize("file_format", ["binary", "ascii", "hdf5"])
def test_declared_null_value_is_dropped(tmp_path, reference, file_format):
    table = vstack([TABLE, replace_columns(make_catalogue(3, seed=1), WEIGHT=[999.0] * 3)])
    if file_format == "hdf5":
        with h5py.File(tmp_path / "galaxies.fits", "w") as file:
            file.update(table.columns)
            file["WEIGHT"].attrs["_FillValue"] = 999.0
    else:
        hdu_class, code = (fits.TableHDU, "D25.17") if file_format == "ascii" else (fits.BinTableHDU, "D")
        hdu_class.from_columns([fits.Column(name, code, array=table[name]) for name in table.colnames]).writeto(
            tmp_path / "galaxies.fits"
        )
        fits.setval(tmp_path / "galaxies.fits", "TNULL5", value="999" if file_format == "ascii" else 999, ext=1)
    assert_same_maps(grid_table(tmp_path), reference)


@pytest.mark.parametrize(
    ("files", "message_pattern"),
    [
        (["galaxies.fits", "./galaxies.fits[1]"], "hold the same galaxies"),
        (["galaxies.fits", "copy.csv"], "hold the same galaxies"),
        (["galaxies.fits", "part.fits"], "repeat a galaxy, as in galaxies.fits and part.fits"),
        (["doubled.fits"], r"about (49|50|51)% of the rows repeat"),
    ],
)
def test_duplicate_galaxies_are_rejected(tmp_path, files, message_pattern):
    TABLE[::-1].write(tmp_path / "copy.csv")
    TABLE[:100].write(tmp_path / "part.fits")
    vstack([make_catalogue(20_000)] * 2).write(tmp_path / "doubled.fits")
    with pytest.raises(SimulatorError, match=message_pattern):
        grid_table(tmp_path, TABLE, catalogue=files)
