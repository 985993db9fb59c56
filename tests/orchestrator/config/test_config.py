"""Bad input exits 2 with one message that names the cause, before Ray starts or a store is made."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.record import decode_config_record, encode_config_record
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.ray_backend import connection as cluster
from tests.support import cases

CONFIGS = sorted((cases.ROOT / "configs").glob("*.toml"))


@pytest.fixture
def get_refusal(cli, tmp_path, monkeypatch):
    def get_refusal(config):
        monkeypatch.setattr(cluster.Node, "__init__", lambda *_: pytest.fail("Ray was started"))
        code, out, err = cli("run", config, "--store", tmp_path / "run.zarr")
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert str(config) in err
        assert not (tmp_path / "run.zarr").exists()
        return err

    return get_refusal


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_example_config_round_trips_through_json(path):
    config = parse_config(path.read_text())
    assert parse_config(json.loads(json.dumps(config.model_dump(mode="json")))) == config


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("simulations =", "simulatons =", "unknown key budget.simulatons; did you mean simulations?"),
        ("[budget]", "[Budget]", "unknown key Budget; did you mean budget?"),
        ("python =", "pyton =", "unknown key simulator.pyton; did you mean python?"),
        ("python =", "cpu = 2\npython =", "unknown key simulator.cpu; did you mean cpus?"),
        ("python =", "patches = 2\npython =", "simulator.patches does not apply"),
        ("python =", "model = 'gaussian'\npython =", "exactly one of model, python, command and suite"),
        ("a = { uniform", "a = { unifrom", "unknown key parameters.a.unifrom; did you mean uniform?"),
        (
            "a = { uniform = [-1, 1]",
            "a = { uniform = [1, -1]",
            "parameters.a.uniform: the range [1.0, -1.0] is reversed",
        ),
        ("a = { uniform = [-1, 1]", "a = { uniform = [1, 1]", "is empty"),
        ("c = 2.5", "c = [1, 2]", "parameters.c is [1, 2]; give a finite number, or a prior"),
        ("c = 2.5", "c = 2,5", "not valid TOML"),
        ("simulations = 40", "simulations = 4", "a posterior needs 16"),
        ("simulations = 40", "simulations = 4000000000", "budget.simulations should be less than"),
        ("[budget]\nsimulations = 40", "", "budget is missing"),
        ("observed.txt", "absent.txt", "absent.txt does not exist"),
        ("simulator.py", "absent.py", "absent.py does not exist"),
        (":simulate", ":simulat3", "has no function simulat3"),
        ("simulator.py:simulate", "simulator.py", "names no function"),
        ("simulator.py", "absent_package.module", "there is no module absent_package"),
        ('vector = "observed.txt"', "mock = { a = 0.1 }", "observation.mock: b has no value"),
        ('vector = "observed.txt"', "", "exactly one of shear"),
    ],
)
def test_invalid_config_error_names_key(get_refusal, tmp_path, old, new, message):
    config = cases.write_case(tmp_path)
    cases.replace_text(config, old, new)
    assert message in get_refusal(config)


def test_excess_features_are_refused_before_simulating(get_refusal, tmp_path):
    config = cases.write_case(tmp_path)
    np.savetxt(tmp_path / "observed.txt", np.ones(5000))
    assert len(load_config(config).observed) == 5000
    np.savetxt(tmp_path / "observed.txt", np.ones(5001))
    assert "5001 features, and the limit is 5000" in get_refusal(config)


def test_missing_config_error_names_file(get_refusal, tmp_path):
    assert "No such file" in get_refusal(tmp_path / "absent.toml")


def test_unwritable_store_is_refused_before_mock(cli, tmp_path):
    config = cases.write_case(tmp_path)
    cases.replace_text(config, 'vector = "observed.txt"', "mock = { a = 0.1, b = 0.1 }")
    code, _, err = cli("run", config, "--store", config / "run.zarr")
    assert (code, f"cannot write in {config}" in err, cases.read_call_seeds(tmp_path)) == (2, True, [])


@pytest.fixture
def survey_config(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text((cases.ROOT / "configs/shear-maps.toml").read_text().replace(".fits", ".npy"))
    np.save(tmp_path / "counts.npy", np.full((64, 64), 100.0))
    np.savetxt(tmp_path / "redshifts.txt", [[z, z * z * np.exp(-3 * z)] for z in np.linspace(0.05, 3, 60)])
    for seed, name in enumerate(("g1", "g2")):
        np.save(tmp_path / name, np.random.default_rng(seed).normal(0, 0.03, (64, 64)))
    return config


def test_shear_maps_give_observation_and_record_keeps_survey(survey_config):
    inputs = load_config(survey_config)
    assert inputs.observed.shape == (len(inputs.feature_names),)
    assert decode_config_record(*encode_config_record(inputs)).simulator_spec.survey["counts"].shape == (1, 64, 64)


def test_invalid_map_or_prior_error_names_cause(get_refusal, survey_config, tmp_path):
    np.save(tmp_path / "g2", np.zeros((64, 32)))
    assert "g2.npy has shape (64, 32)" in get_refusal(survey_config)
    np.save(tmp_path / "g2", np.where(np.eye(64), np.nan, 0))
    assert "NaN" in get_refusal(survey_config)
    np.save(tmp_path / "g2", np.load(tmp_path / "g1.npy").T)
    cases.replace_text(survey_config, "[0.1, 0.8]", "[0.001, 0.8]")
    assert "omega_m" in get_refusal(survey_config)


@pytest.mark.parametrize("command", [["run"], ["status"], ["status", "a", "--jsn"], ["nonsense"]])
def test_invalid_command_line_exits_2(cli, command):
    code, _, err = cli(*command)
    assert (code, err.count("\n")) == (2, 1)


_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(CONFIGS), st.data(), _VALUES)
def test_arbitrary_value_parses_or_raises_input_error(path, data, value):
    table = tables = tomllib.loads(path.read_text())
    while isinstance(table[key := data.draw(st.sampled_from(list(table)))], dict) and data.draw(st.booleans()):
        table = table[key]
    table[key] = value
    try:
        assert parse_config(tables).space.inferred
    except InputError as error:
        assert str(error)


def test_cli_and_worker_import_no_heavy_library():
    def list_loaded_modules(*modules):
        script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    heavy = {"jax", "ray", "xarray", "scipy", "pydantic", "matplotlib"}
    assert not heavy & list_loaded_modules("lensloop.orchestrator.cli", "lensloop.orchestrator.results")
    assert not (heavy | {"zarr"}) & list_loaded_modules("lensloop.orchestrator.execution.processes.worker")
