"""Data vectors and covariances from two-point FITS and sacc files."""

from pathlib import Path

import numpy as np
import pytest
import sacc
from astropy.io import fits

from lensloop.orchestrator.config_loading import load_config
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.two_point import read_two_point_covariance, read_two_point_vector

VALUES = np.arange(1.0, 11)
COVARIANCE = np.diag(VALUES) + 0.01 * np.outer(VALUES, VALUES)


def write_two_point_file(path, covariance=COVARIANCE, values=VALUES):
    """The extensions are in the opposite order to the blocks of the covariance: xim in rows 0-3, xip in 4-9."""
    hdus = [fits.PrimaryHDU()]
    for name, rows in (("xip", values[4:]), ("xim", values[:4])):
        index = np.arange(len(rows))
        columns = {"BIN1": index * 0 + 1, "BIN2": index % 2 + 1, "VALUE": rows, "ANG": 2.5 * (1 + index // 2)}
        hdus.append(fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), names=list(columns))))
        hdus[-1].header.update({"2PTDATA": True, "EXTNAME": name, "QUANT1": "G+R"})
    if covariance is not None:
        hdus.append(fits.ImageHDU(covariance, name="COVMAT"))
        hdus[-1].header.update(COVDATA=True, STRT_0=0, NAME_0="xim", STRT_1=4, NAME_1="xip")
    fits.HDUList(hdus).writeto(path)
    return path


def test_extensions_follow_the_selector_order(tmp_path):
    path, order = write_two_point_file(tmp_path / "xi.fits"), [*range(4, 10), *range(4)]
    values, names = read_two_point_vector(Path(f"{path}[XIP, xim]"))
    assert values.tolist() == VALUES[order].tolist()
    assert names[:3] == ("xip/1-1/theta=2.5", "xip/1-2/theta=2.5", "xip/1-1/theta=5")
    expected = COVARIANCE[np.ix_(order, order)]
    assert np.array_equal(read_two_point_covariance(Path(f"{path}[xip,xim]")), expected)
    for location in (path, Path(f"{path}[xim, xip]")):
        assert np.array_equal(read_two_point_covariance(location, names), expected)
    with pytest.raises(SimulatorError, match="no row for the feature xip/1-1"):
        read_two_point_covariance(Path(f"{path}[xim]"), names)


@pytest.mark.parametrize(
    ("selector", "options", "message"),
    [
        ("", {}, "holds xip, xim; name those to use"),
        ("[gammat]", {}, "no statistic called gammat"),
        ("[xip, XIP]", {}, "twice"),
        ("[xip]", {"covariance": None}, "no covariance for xip"),
        ("[xip]", {"covariance": np.eye(11)}, "xip has 6 rows, but its block of the covariance has 7"),
        ("[xim]", {"values": VALUES * np.nan}, "xim/1-1/theta=2.5 is nan"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, selector, options, message):
    location = Path(f"{write_two_point_file(tmp_path / 'xi.fits', **options)}{selector}")
    with pytest.raises(SimulatorError, match=message):
        read_two_point_vector(location)
        read_two_point_covariance(location)


@pytest.mark.parametrize("method", ["save_fits", "save_hdf5"])
def test_interleaved_sacc_data_type_keeps_its_covariance(tmp_path, method):
    dataset, path = sacc.Sacc(), tmp_path / "cl.sacc"
    dataset.add_tracer("NZ", "source_0", np.linspace(0, 1, 5), np.ones(5))
    for index, value in enumerate(VALUES):
        data_type = ("galaxy_shear_cl_ee", "galaxy_shear_cl_bb")[index % 2]
        dataset.add_data_point(data_type, ("source_0", "source_0"), value, ell=100 * (1 + index // 2))
    dataset.add_covariance(COVARIANCE)
    getattr(dataset, method)(str(path))
    values, names = read_two_point_vector(Path(f"{path}[galaxy_shear_cl_bb]"))
    assert values.tolist() == VALUES[1::2].tolist()
    assert names[1] == "galaxy_shear_cl_bb/source_0-source_0/ell=200"
    assert np.array_equal(read_two_point_covariance(path, names), COVARIANCE[1::2, 1::2])


def test_config_reads_vector_covariance_and_feature_names(tmp_path):
    path = write_two_point_file(tmp_path / "xi.fits")
    tables = {"parameters": {"a": {"uniform": [0, 1]}}, "budget": {"simulations": 32}}
    inputs = load_config(tables | {"observation": {"vector": f"{path}[xim]"}, "learner": {"covariance": path}})
    assert np.array_equal(inputs.covariance, COVARIANCE[:4, :4])
    assert inputs.observed.tolist() == VALUES[:4].tolist()
    assert inputs.feature_names[-1] == "xim/1-2/theta=5"
