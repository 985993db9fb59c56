import h5py
import numpy as np
import pytest
from astropy.table import Table

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io import tables
from tests.support.inputs.mock_catalogues import assert_same_maps, grid_table, make_catalogue, replace_columns

TABLE = make_catalogue(2000)
ROW_COUNT = len(TABLE)
RAMP = np.linspace(0, 1, ROW_COUNT)
SHEARS = {"1p": (0.01, 0), "1m": (-0.01, 0), "2p": (0, 0.01), "2m": (0, -0.01)}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return grid_table(tmp_path_factory.mktemp("reference"), TABLE)


def make_hsc_catalogue(prefix, weight_name):
    """Return distortions that calibrate to `TABLE` in each of two bins, the bins, and their responsivities."""
    e_rms, m, c, bins = 0.3 + 0.15 * RAMP, -0.2 * RAMP, 0.03 * RAMP, (RAMP > 0.5).astype(int)
    weight = np.array(TABLE["WEIGHT"])
    mean_square, mean_m = (np.bincount(bins, weight * x) / np.bincount(bins, weight) for x in (e_rms**2, m))
    responsivity = 2 * (1 - mean_square)
    columns = {f"derived_{weight_name}": weight, "derived_rms_e": e_rms, "derived_shear_bias_m": m}
    for component, bias in ((1, c), (2, -c)):
        columns[f"e{component}"] = responsivity[bins] * ((1 + mean_m[bins]) * TABLE[f"E{component}"] + bias)
        columns[f"derived_shear_bias_c{component}"] = bias
    positions = {"i_ra": TABLE["RA"], "i_dec": TABLE["DEC"], "zbin": bins}
    return Table(positions | {f"{prefix}_{name}": values for name, values in columns.items()}), bins, responsivity


@pytest.mark.parametrize("names", [("ishape_hsm_regauss", "shape_weight"), ("i_hsmshaperegauss", "weight")])
def test_hsc_distortions_are_calibrated_per_bin(tmp_path, names):
    table, bins, responsivity = make_hsc_catalogue(*names)
    expected = grid_table(tmp_path, replace_columns(TABLE, zbin=bins), bin_count=2)
    assert_same_maps(grid_table(tmp_path, table, bin_count=2), expected)
    assert_same_maps(grid_table(tmp_path, bin_count=2, response=list(responsivity)), expected)
    with pytest.raises(SimulatorError, match="would replace the response"):
        grid_table(tmp_path, bin_count=2, response=1.02)
    table.remove_column(f"{names[0]}_derived_rms_e")
    assert_same_maps(grid_table(tmp_path, table, bin_count=2, response=list(responsivity)), expected)
    with pytest.raises(SimulatorError, match="needs the responsivity"):
        grid_table(tmp_path, bin_count=2)


@pytest.mark.parametrize("template", ["E{}_{}", "sheared_{1}_e{0}"])
def test_response_is_derived_from_sheared_ellipticities(tmp_path, reference, template):
    columns = {f"E{component}": 0.6 * TABLE[f"E{component}"] for component in "12"}
    for shear, step in SHEARS.items():
        columns[template.format(shear[0], shear)] = columns[f"E{shear[0]}"] + 0.6 * sum(step)
    assert_same_maps(grid_table(tmp_path, replace_columns(TABLE, **columns)), reference)
    assert_same_maps(grid_table(tmp_path, response=0.6), reference)
    assert grid_table(tmp_path, metacal_shear=0.02).metadata["response"] == pytest.approx([0.3])
    assert grid_table(tmp_path, columns={"response": False}).metadata["response"] == [1]
    with pytest.raises(SimulatorError, match="may be the response"):
        grid_table(tmp_path, ignore_columns="*2m*")


def test_selection_response_removes_bias_of_shear_dependent_cut(tmp_path):
    """Rotated pairs cancel the shape noise, and the cut on |e| lowers the response by a third."""
    table, true_shear = make_catalogue(100_000), 0.02
    for name in ("E1", "E2"):
        table[name][1::2] = -table[name][::2]
        table[name] += true_shear
    table = replace_columns(table, WEIGHT=None, R11=np.ones(len(table)), R22=np.ones(len(table)))
    for suffix, (g1, g2) in ({"": (0, 0)} | {f"_{name}": step for name, step in SHEARS.items()}).items():
        table[f"size{suffix}"] = np.hypot(table["E1"] + g1, table["E2"] + g2)
    cuts = {"size": [0, 0.5]}
    assert np.mean(grid_table(tmp_path, table, cuts=cuts).metadata["mean_shear"]) == pytest.approx(true_shear, rel=0.06)
    uncorrected = grid_table(tmp_path, cuts=cuts, selection_response=False)
    assert np.mean(uncorrected.metadata["mean_shear"]) < 0.8 * true_shear


@pytest.fixture
def des_release(tmp_path, monkeypatch):
    """Write DES Y3's three files. Return the selected rows as a plain table with the total response of each bin."""
    monkeypatch.setattr(tables, "CHUNK_ROWS", 700)
    rng, variants = np.random.default_rng(3), {}
    e, identifiers = np.array([TABLE["E1"], TABLE["E2"]]), np.arange(ROW_COUNT)
    with (
        h5py.File(tmp_path / "metacal.h5", "w") as metacal,
        h5py.File(tmp_path / "index.h5", "w") as index,
        h5py.File(tmp_path / "sompz.h5", "w") as sompz,
    ):
        index["catalog/metacal"] = h5py.ExternalLink("metacal.h5", "catalog")
        for shear, step in ({"": (0, 0)} | SHEARS).items():
            group, suffix = (f"sheared_{shear}", f"_{shear}") if shear else ("unsheared", "")
            sheared = e + 0.7 * np.array(step)[:, None]
            modulus = np.hypot(*sheared)
            is_selected, weight = (modulus < 0.7) & (identifiers % 3 > 0), 2 - modulus
            bins = (RAMP + 0.1 * modulus > 0.5).astype(int)
            variants[shear] = is_selected, weight, bins
            metacal.create_group(f"catalog/{group}").update(e_1=sheared[0], e_2=sheared[1], weight=weight)
            sompz.create_group(f"catalog/sompz/{group}").update(bhat=bins, coadd_object_id=identifiers)
            index[f"index/select{suffix}"] = rng.permutation(np.flatnonzero(is_selected))
            for label in (0, 1):
                index[f"index/select{suffix}_bin{label + 1}"] = np.flatnonzero(is_selected & (bins == label))
        metacal["catalog/unsheared"].update(
            ra=TABLE["RA"], dec=TABLE["DEC"], coadd_object_id=identifiers, R11=0.6 + 0.2 * RAMP, R22=0.7 + 0 * RAMP
        )

    def compute_bin_means(shear):
        is_selected, weight, bins = variants[shear]
        return np.bincount(bins, is_selected * weight * e[int(shear[0]) - 1]) / np.bincount(bins, is_selected * weight)

    selection_response = sum(compute_bin_means(f"{c}p") - compute_bin_means(f"{c}m") for c in "12") / 0.04
    assert (abs(selection_response) > 0.02).all()
    is_selected, weight, bins = variants[""]
    response = 0.65 + 0.1 * RAMP + selection_response[bins]
    return replace_columns(TABLE, WEIGHT=weight, zbin=bins, response=response)[is_selected]


@pytest.mark.parametrize(
    "observation",
    [
        {"catalogue": "index.h5"},
        {"catalogue": "metacal.h5", "selection_file": "index.h5"},
        {"catalogue": "metacal.h5[catalog/unsheared]", "selection_file": "index.h5", "bin_file": "sompz.h5"},
    ],
)
def test_des_release_applies_index_bins_and_selection_response(tmp_path, des_release, observation):
    gridded = grid_table(tmp_path, bin_count=2, **observation)
    assert_same_maps(gridded, grid_table(tmp_path, des_release, bin_count=2))
    assert gridded.metadata["rows"]["used"] == len(des_release)


def test_incomplete_des_release_is_rejected(tmp_path, des_release):
    with pytest.raises(SimulatorError, match="selection_file"):
        grid_table(tmp_path, catalogue="metacal.h5")
    assert grid_table(tmp_path, catalogue="metacal.h5", selection_file=False).metadata["rows"]["used"] == ROW_COUNT
    for columns, message_pattern in (
        ({"bhat": np.arange(ROW_COUNT) % 2, "coadd_object_id": np.arange(ROW_COUNT)[::-1]}, "coadd_object_id differs"),
        ({"bhat": np.arange(ROW_COUNT + 1) % 2}, "differ in length"),
    ):
        Table(columns).write(tmp_path / "bins.fits", overwrite=True)
        with pytest.raises(SimulatorError, match=message_pattern):
            grid_table(tmp_path, bin_count=2, catalogue="index.h5", bin_file="bins.fits")
    with h5py.File(tmp_path / "index.h5", "a") as index:
        for name in [name for name in index["index"] if "_2m" in name]:
            del index["index"][name]
    with pytest.raises(SimulatorError, match="no counterpart for the shears 2m"):
        grid_table(tmp_path, bin_count=2, catalogue="index.h5")


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("gold_weight", 2.0, "weight"),
        ("w_iv", 300.0, "weight"),
        ("SENS_AVG", 0.6, "response"),
        ("R", 0.7, "response"),
        ("mcal_R", [[0.7, 0], [0, 0.7]], "response"),
        ("m_corr", -0.05, "m"),
        ("NBC_C2", 0.002, "c2"),
        ("rms_e", 0.39, "e_rms"),
        ("flags_select", 0, "selection"),
    ],
)
def test_unused_calibration_column_is_rejected_until_declined(tmp_path, reference, name, value, role):
    with pytest.raises(SimulatorError, match=f"{name} may be the {role}"):
        grid_table(tmp_path, replace_columns(TABLE, **{name: [value] * ROW_COUNT}))
    assert_same_maps(grid_table(tmp_path, ignore_columns=[name.upper()]), reference)
    decision = {"cuts": {name: [0, 0]}} if role == "selection" else {"columns": {role: role == "weight" and "WEIGHT"}}
    assert_same_maps(grid_table(tmp_path, **decision), reference)


def test_photometry_is_not_mistaken_for_calibration(tmp_path, reference):
    columns = {"r": 23.0, "M_r": -20.0, "extinction_r": 0.1, "FLAGS_WEIGHT": 0, "psf_e1": 0.01, "R12": 0.0, "c": "a"}
    table = replace_columns(TABLE, **{name: [value] * ROW_COUNT for name, value in columns.items()})
    assert_same_maps(grid_table(tmp_path, table), reference)
