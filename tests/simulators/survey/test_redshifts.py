import numpy as np
import pytest
import sacc
from astropy.io import fits
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.survey.redshifts import read_redshifts

Z = np.linspace(0.05, 1.95, 20)
BINS = np.exp(-(((Z - np.array([[0.5], [1.0]])) / 0.2) ** 2))


def write_two_point(path, names):
    columns = {"Z_LOW": Z - 0.05, "Z_MID": Z, "Z_HIGH": Z + 0.05}
    hdus = [fits.PrimaryHDU(), fits.table_to_hdu(Table({"VALUE": [1.0]}, meta={"EXTNAME": "xip"}))]
    for name, (first, second) in zip(names, (BINS[::-1], BINS), strict=True):
        meta = {"EXTNAME": name, "NZDATA": True}
        hdus.append(fits.table_to_hdu(Table(columns | {"BIN1": first, "BIN2": second}, meta=meta)))
    fits.HDUList(hdus).writeto(path)


def write_sacc(path, save_method):
    data = sacc.Sacc()
    data.add_tracer("NZ", "lens", Z, BINS.sum(0), quantity="galaxy_density")
    for name, values in zip(("far", "near"), BINS[::-1], strict=True):
        data.add_tracer("NZ", name, Z, values, quantity="galaxy_shear")
    data.add_data_point("galaxy_shear_cl_ee", ("far", "far"), 1.0, ell=10)
    getattr(data, save_method)(str(path))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a", lambda path: write_two_point(path, ("nz_lens", "nz_source"))),
        ("a[nz_tpz]", lambda path: write_two_point(path, ("nz_bpz", "nz_tpz"))),
        ("a[nz_bpz, BIN2, BIN1]", lambda path: write_two_point(path, ("nz_bpz", "nz_tpz"))),
        ("a[near,far]", lambda path: write_sacc(path, "save_fits")),
        ("b", lambda path: write_sacc(path, "save_hdf5")),
        ("c", lambda path: write_sacc(path, "save_fits")),
        ("f", lambda path: np.savetxt(path, np.c_[BINS[1], Z, BINS[0]], header="BIN2 z BIN1")),
        ("d", lambda path: np.savetxt(path, np.c_[Z - 0.05, BINS.T], header="binstart one two")),
        ("e", lambda path: np.savetxt(path, np.c_[Z - 0.05, Z + 0.05, BINS.T], header="z_min z_max one two")),
    ],
)
def test_all_formats_give_same_redshifts(tmp_path, name, write):
    write(tmp_path / name[0])
    z, n_of_z = read_redshifts([tmp_path / name])
    np.testing.assert_allclose(z, Z)
    np.testing.assert_allclose(n_of_z, BINS / np.trapezoid(BINS, Z)[:, None], atol=1e-9)


def test_multiple_redshift_extensions_require_selector(tmp_path):
    write_two_point(tmp_path / "a.fits", ("nz_bpz", "nz_tpz"))
    with pytest.raises(SimulatorError, match=r"NZ_BPZ, NZ_TPZ.*a\.fits\[NZ_TPZ\]"):
        read_redshifts([tmp_path / "a.fits"])


def read_mean_redshifts(directory, header, columns, selectors=""):
    np.savetxt(directory / "nz.txt", np.column_stack(columns), header=header)
    z, n_of_z = read_redshifts([directory / f"nz.txt{selectors}"])
    return np.trapezoid(z * n_of_z, z)


@pytest.mark.parametrize(
    ("header", "columns", "selectors"),
    [
        *((header, [Z - 0.05, BINS[1]], "") for header in ("# binstart, density", "z_lo nz", "Z_LEFT;n(z)", "zmin N")),
        ("n z_upper", [BINS[1], Z + 0.05], ""),
        ("z_lo z_hi n", [Z - 0.05, Z + 0.05, BINS[1]], ""),
        ("p(z) z_centre", [BINS[1], Z], ""),
        ("z sigma_nz nz", [Z, BINS[0], BINS[1]], ""),
        ("z n n_err", [Z, BINS[1], BINS[0]], ""),
        ("Calibrated histogram", [Z, BINS[1]], ""),
        ("z_edge n", [Z - 0.05, BINS[1]], "[z_low=z_edge]"),
        ("z nz_bpz nz_dir", [Z, *BINS], "[nz_dir]"),
        ("", [np.arange(20), Z - 0.05, Z + 0.05, *BINS], "[z_low=2, z_high=3, 5]"),
    ],
)
def test_header_or_selectors_identify_columns(tmp_path, header, columns, selectors):
    assert read_mean_redshifts(tmp_path, header, columns, selectors) == pytest.approx([1.0], abs=1e-6)


@pytest.mark.parametrize(
    ("header", "columns", "message_pattern"),
    [
        ("z_edge n", [Z, BINS[0]], "bin edges"),
        ("z is the lower edge of each bin\nz n", [Z, BINS[0]], "bin edges"),
        ("z_phot z_spec n", [Z, Z, BINS[0]], "any of z_phot, z_spec"),
        ("Source redshifts", [Z, BINS[0]], "may be a title"),
        ("", [BINS[0], Z], "no column is named z"),
        ("z nz_bpz nz_dir", [Z, *BINS], "may not all be redshift bins"),
        ("z bin1 bin2 total", [Z, *BINS, BINS.sum(0)], "may not all be redshift bins"),
        ("z source lens", [Z, *BINS], "may not all be redshift bins"),
        ("", [Z, BINS[0], np.sqrt(BINS[0])], "column 3 is a function of column 2"),
        ("", [Z, BINS[0], BINS[0].cumsum()], "column 3 never decreases"),
        ("", [Z, *BINS, BINS.sum(0)], "column 4 is the sum"),
        ("", [Z**2, (Z + 0.1) ** 2, BINS[0]], "second column of redshifts"),
    ],
)
def test_ambiguous_columns_are_rejected(tmp_path, header, columns, message_pattern):
    with pytest.raises(SimulatorError, match=message_pattern):
        read_mean_redshifts(tmp_path, header, columns)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(0, 2**32), st.sampled_from(["density", "counts"]))
def test_histogram_keeps_its_mean_redshift(tmp_path_factory, row_count, seed, name):
    rng = np.random.default_rng(seed)
    widths, counts = rng.uniform(0.02, 0.5, row_count), rng.uniform(1, 100, row_count)
    high = widths.cumsum()
    columns = [np.r_[0, high[:-1]], high, counts if name == "counts" else counts / widths]
    mean_z = read_mean_redshifts(tmp_path_factory.mktemp("nz"), f"z_lo z_hi {name}", columns)
    assert mean_z == pytest.approx([np.average(high - widths / 2, weights=counts)], abs=0.003)


def test_distribution_listed_twice_is_rejected(tmp_path):
    np.savetxt(tmp_path / "nz.txt", np.c_[Z, BINS[0]])
    with pytest.raises(SimulatorError, match="listed twice"):
        read_redshifts([tmp_path / "nz.txt"] * 2)


def test_two_point_file_without_source_redshifts_is_rejected(tmp_path):
    write_two_point(path := tmp_path / "a.fits", ("nz_lens", "nz_source"))
    for hdu_count, message_pattern in ((3, "NZ_LENS, and no NZ_SOURCE"), (2, "holds no n")):
        with fits.open(path) as hdus:
            hdus[:hdu_count].writeto(tmp_path / "b.fits", overwrite=True)
        with pytest.raises(SimulatorError, match=message_pattern):
            read_redshifts([tmp_path / "b.fits"])


def test_legacy_sacc_file_prints_nothing(tmp_path, capsys):
    write_sacc(path := tmp_path / "a.fits", "save_fits")
    with fits.open(path, "update") as hdus:
        next(hdu for hdu in hdus[1:] if "sacc_ordering" in hdu.columns.names).columns.del_col("sacc_ordering")
    sacc.Sacc.load_fits(str(path))
    assert capsys.readouterr().out
    read_redshifts([path])
    assert not capsys.readouterr().out


def test_column_of_notes_is_skipped_but_malformed_numbers_are_rejected(tmp_path):
    (path := tmp_path / "nz.csv").write_text("z,bin1,bin2\n0,0,first\n1,2,peak\n2,0,last\n")
    assert read_redshifts([path])[1].tolist() == [[0, 1, 0]]
    path.write_text("z,bin1,bin2\n0,0,1 200\n1,2,3 400\n2,0,1 100\n")
    with pytest.raises(SimulatorError, match="1 200"):
        read_redshifts([path])
