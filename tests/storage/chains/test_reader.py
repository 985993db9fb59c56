"""Each sampler's files give the posterior that they were written from."""

import numpy as np
import pytest

import lensloop
from lensloop.storage.chains.names import resolve_quantity
from tests.support.inputs import chains
from tests.support.inputs.chains import NAMES, matches_posterior, read_error

MARKOV_WRITERS = [chains.write_getdist, chains.write_cobaya, chains.write_montepython, chains.write_emcee]
NESTED_WRITERS = [chains.write_multinest, chains.write_polychord, chains.write_nautilus, chains.write_importance]


@pytest.mark.parametrize("write_chain", MARKOV_WRITERS + NESTED_WRITERS)
def test_format_gives_posterior_without_writing_files(write_chain, tmp_path):
    source = write_chain(tmp_path)
    (tmp_path / "run.py_mcsamples").write_bytes(b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "unpickled"))
    before = sorted(tmp_path.iterdir())
    result = lensloop.read_samples(source, NAMES)
    assert matches_posterior(result)
    assert result.names == NAMES
    assert not result.warnings
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("write_chain", MARKOV_WRITERS)
def test_burn_in_is_removed_only_if_present(write_chain, tmp_path):
    source = write_chain(tmp_path)
    assert lensloop.read_samples(source, NAMES).report["burn_in"].startswith("burn-in removed")
    assert not matches_posterior(lensloop.read_samples(source, NAMES, burn_in=0))
    assert lensloop.read_samples(write_chain(tmp_path, offset=0), NAMES).report["burn_in"].startswith("no burn-in")


@pytest.mark.parametrize("write_chain", NESTED_WRITERS)
def test_nested_chain_has_no_burn_in(write_chain, tmp_path):
    result = lensloop.read_samples(write_chain(tmp_path), NAMES, burn_in=0.5)
    assert result.report["burn_in"] == "no burn-in removed (nested sampling)"
    assert matches_posterior(result)


def test_nested_chain_in_getdist_layout_is_detected_by_row_order(tmp_path):
    points, level, log_weights = chains.sample_nested()
    np.savetxt(tmp_path / "run.txt", np.column_stack([np.exp(log_weights), -level, points]))
    (tmp_path / "run.paramnames").write_text("omegam\nsigma8\nh\n")
    result = lensloop.read_samples(tmp_path / "run", NAMES)
    assert "nested" in result.report["burn_in"]
    assert matches_posterior(result)


def test_tempered_chain_is_reweighted(tmp_path):
    assert matches_posterior(lensloop.read_samples(chains.write_cobaya(tmp_path, offset=0, temperature=2), NAMES))


@pytest.mark.parametrize("name", ["", "log.param", "2026-01-01_9000", "2026-01-01_9000_", "2026-01-01_9000__2.txt"])
def test_montepython_scales_apply_for_every_path_form(name, tmp_path):
    chains.write_montepython(tmp_path)
    assert matches_posterior(lensloop.read_samples(tmp_path / name, NAMES))
    (tmp_path / "log.param").unlink()
    assert matches_posterior(lensloop.read_samples(tmp_path / name, NAMES))


def test_montepython_restart_rows_count_once(tmp_path):
    rows = lensloop.read_samples(chains.write_montepython(tmp_path), NAMES).report["rows"]
    lines = (tmp_path / "2026-01-01_9000__1.txt").read_text().splitlines(keepends=True)
    (tmp_path / "2025-12-31_500__1.txt").write_text("".join(lines[:500]))
    assert lensloop.read_samples(tmp_path, NAMES).report["rows"] == rows


@pytest.mark.parametrize(
    ("quantity", "spellings"),
    [
        ("Ωm", "omegam Omega_m omega_m cosmological_parameters--omega_m COSMOLOGICAL_PARAMETERS--OMEGA_M"),
        ("Ωb h²", "omegabh2 ombh2 cosmological_parameters--ombh2"),
        ("Ωc h²", "omegach2 omch2 omega_cdm"),
        ("ln 10¹⁰As", "logA ln10^{10}A_s ln_A_s_1e10"),
        ("h", "h cosmological_parameters--h0"),
        ("H0", "H0 cosmological_parameters--hubble"),
    ],
)
def test_spellings_resolve_to_quantity(quantity, spellings):
    assert {resolve_quantity(name) for name in spellings.split()} == {quantity}


def test_montepython_omega_m_is_physical_density(tmp_path, cli):
    (tmp_path / "mp").mkdir()
    montepython_directory, other = chains.write_montepython(tmp_path / "mp"), chains.write_getdist(tmp_path)
    result = lensloop.read_samples(montepython_directory, ["omega_m"])
    assert result.mean["omega_m"] == pytest.approx(0.147, abs=0.002)
    assert "Ωm h²" in result.warnings[0]
    code, out, err = cli("tension", montepython_directory, other, "--params", "omega_m", "sigma8")
    assert (code, out) == (2, "")
    assert "ambiguous" in err
    for file in (tmp_path / "mp").glob("*param*"):
        file.write_text(file.read_text().replace("'h'", "'x'"))
    assert "no h or H0" in read_error(montepython_directory, ["omegam"])


def test_derived_s8_overrides_sampled_input():
    draws = np.random.default_rng(0).standard_normal(500)
    columns = {"cosmological_parameters--s_8_input": 0.8 + draws / 50, "S_8": 0.7 + draws / 50}
    assert lensloop.read_samples(columns, ["S8"]).mean["S8"] == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("removed_byte_count", [3, 20])
def test_truncated_last_line_is_dropped_with_warning(removed_byte_count, tmp_path):
    root = chains.write_getdist(tmp_path)
    rows = lensloop.read_samples(root, NAMES, burn_in=0).report["rows"]
    file = tmp_path / "run_2.txt"
    file.write_bytes(file.read_bytes()[:-removed_byte_count])
    result = lensloop.read_samples(root, NAMES, burn_in=0)
    assert result.report["rows"] == rows - 1
    assert result.warnings == [f"{file}: the last line is truncated, and was left out"]


def test_truncated_nested_chain_is_refused(tmp_path):
    file = chains.write_nautilus(tmp_path)
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:2000]) + lines[2000][:30])
    assert "truncated" in read_error(file)
    file.write_text("".join(lines[:2000]))
    assert "truncated" in read_error(file)
    file.write_text("".join(lines[:-1]))
    assert "no `nsample` footer" in lensloop.read_samples(file, NAMES).warnings[0]


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "My best chain\n\n" + text.replace("\t", ";") + "\n\n",
        lambda text: text[1:].replace("\t", ",").upper(),
    ],
    ids=["windows", "title", "csv"],
)
def test_resaved_file_gives_same_samples(transform_text, tmp_path):
    file = chains.write_nautilus(tmp_path)
    expected = lensloop.read_samples(file, NAMES)
    file.write_text(transform_text(file.read_text()), newline="")
    assert lensloop.read_samples(file, NAMES).mean == expected.mean


def test_invalid_file_error_names_cause(tmp_path):
    assert "no such store" in read_error(tmp_path / "run")
    root, file = chains.write_getdist(tmp_path), tmp_path / "run_1.txt"
    assert "did you mean sigma8" in read_error(root, ["sigma9"])
    assert "same parameter" in read_error(root, ["omegam", "Omega_m"])
    chains.write_getdist(tmp_path, name="other")
    assert "other, run; name one" in read_error(tmp_path)
    (tmp_path / "run.paramnames").write_text("omegam\nsigma8\n")
    assert "has 5 columns" in read_error(root)
    file.write_text(file.read_text() + "1 2 3 oops 5\n")
    assert "line 2001: 'oops'" in read_error(root)
    file.write_text("1 2 ??? 4 5\n" + file.read_text())
    assert "line 1: '???'" in read_error(root)
    file.write_text("1,234;2;3;8;70\n")
    assert "1,234 may be" in read_error(root)
