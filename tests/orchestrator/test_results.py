"""One run with the real learner, from `init` to a chain."""

import json
import shutil
import sys

import getdist
import numpy as np
import pytest

import lensloop
from tests.support import cases, doc_examples


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The store that the manual's example creates, separated from its config, and the output of `run`."""
    directory, shell = tmp_path_factory.mktemp("starter"), cases.Shell()
    shell("init", directory / "project")
    cases.replace_text(directory / "project" / "run.toml", "simulations = 256", "simulations = 48")
    cases.Shell(cwd=directory / "project").execute(
        sys.executable, "-c", doc_examples.read_code_blocks("api.md", "python")[0]
    )
    options = ["--store", directory / "project" / "run.zarr", "--resume", "--plot", directory / "contours.png"]
    stdout = shell("run", directory / "project" / "run.toml", *options).stdout
    shutil.move(directory / "project" / "run.zarr", directory)
    shutil.rmtree(directory / "project")
    return directory / "run.zarr", stdout


def test_run_recovers_mock_and_prints_checks(finished_run, cli):
    store, stdout = finished_run
    status = json.loads(cli("status", store, "--json")[1])
    s_8 = status["posterior"]["s_8"]
    assert (status["state"], status["simulations"]["done"]) == ("finished", 48)
    assert abs(s_8["mean"] - 0.8) < 4 * s_8["std"] < 0.2
    assert cli("check", store)[1] in stdout
    assert json.loads(cli("check", store, "--json")[1])["coverage"].keys() >= {"passed", "p_value"}
    assert store.with_name("contours.png").read_bytes().startswith(b"\x89PNG")


def test_getdist_reads_exported_chain(finished_run, cli, tmp_path):
    code, out, err = cli("export", finished_run[0], "--chain", tmp_path / "chains" / "run", "--samples", 5000)
    assert (code, out, "not publishable" in err) == (0, "", not lensloop.check(finished_run[0])["publishable"])
    chain = getdist.loadMCSamples(str(tmp_path / "chains" / "run"), no_cache=True)
    posterior = lensloop.open(finished_run[0]).posterior
    assert (chain.numrows, chain.getParamNames().list()) == (5000, ["omega_m", "sigma_8", "s_8"])
    assert chain.ranges.getUpper("s_8") == 1.05
    for name in posterior.names:
        assert abs(chain.mean(name) - posterior.mean[name]) < 0.1 * posterior.std[name]


def test_run_opens_rows_and_rounds_as_xarray(finished_run):
    run = lensloop.open(finished_run[0])
    assert run.simulations.summary.shape == (48, 1, len(run.observed))
    np.testing.assert_array_equal(run.round(1).proposals, run.simulations.theta[run.simulations["round"] == 1])
    assert run.round().attrs["posterior"] == run.status()["posterior"]


def test_documented_example_reads_store_with_plain_xarray(finished_run, monkeypatch):
    monkeypatch.chdir(finished_run[0].parent)
    exec(doc_examples.read_code_blocks("store.md", "python")[0], names := {})
    assert names["done"].theta.shape == (48, 2)


def test_init_does_not_overwrite_files(cli, tmp_path):
    (tmp_path / "simulator.py").write_text("mine")
    assert cli("init", tmp_path)[0] == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_export_module_does_not_import_scipy_stats(shell):
    script = "import sys, lensloop.orchestrator.interpret.chain_export; print(*sys.modules)"
    loaded = shell.execute(sys.executable, "-c", script).stdout.split()
    assert "scipy" in loaded and not {"scipy.stats", "jax"} & {*loaded}
