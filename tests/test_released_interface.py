"""The interface of release 0.1.0, which may grow but not shrink.

released_interface.json was recorded from commit c8e742f. Remove an entry only with an upgrade step in the changelog.
"""

import annotationlib
import inspect
import json
import pkgutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.cli import app
from lensloop.orchestrator.config.schema.root import Config

TEST_DIRECTORY = Path(__file__).parent
RELEASED = json.loads((TEST_DIRECTORY / "released_interface.json").read_text())
MAP_CONFIG = """
parameters = { omega_m = { uniform = [0.1, 0.8] }, sigma_8 = { uniform = [0.2, 1.9] } }
simulator = { model = "gaussian" }
observation = { mock = { omega_m = 0.3, sigma_8 = 0.8 } }
budget = { simulations = 64 }
survey = { pixels = 32, pixel_arcmin = 5, galaxies_per_arcmin2 = 10, shape_noise = 0.27, smail = { z0 = 0.5 } }
"""


def list_json_keys(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The items of a list share the list's path."""
    if isinstance(value, list):
        return {path for item in value for path in list_json_keys(item, prefix)}
    if isinstance(value, dict):
        return {path for key in value for path in {prefix + key, *list_json_keys(value[key], f"{prefix}{key}.")}}
    return set()


def list_config_keys(node, definitions, prefix=""):
    """Return the dotted path of every key in a JSON schema, with `*` for a name that the user chooses."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    children = [(option, prefix) for option in node.get("anyOf", []) + node.get("oneOf", [])]
    children += [(child, f"{prefix}{key}.") for key, child in node.get("properties", {}).items()]
    if isinstance(node.get("additionalProperties"), dict):
        children.append((node["additionalProperties"], f"{prefix}*."))
    keys = {prefix + key for key in node.get("properties", ())}
    return keys.union(*(list_config_keys(child, definitions, path) for child, path in children))


def require_compatible_signature(function, released_parameters):
    """Check a signature against a string such as "a b=? * c=?", where `=?` marks a parameter with a default."""
    positional, _, keyword_only = (part.split() for part in released_parameters.partition("*"))
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    names = [parameter.removesuffix("=?") for parameter in positional + keyword_only]
    assert list(signature.parameters)[: len(positional)] == names[: len(positional)]
    signature.bind_partial(*positional)
    signature.bind(**dict.fromkeys(names))
    signature.bind(**{name: None for name in positional + keyword_only if not name.endswith("=?")})


def write_command_inputs(directory):
    """Write a released store, a config and chains, and return the arguments of each command that prints JSON."""
    with tarfile.open(TEST_DIRECTORY / "storage" / "formats" / "1.tar.xz") as archive:
        archive.extractall(directory)
    (directory / "maps.toml").write_text(MAP_CONFIG)
    rng = np.random.default_rng(0)
    first, second, prior = (directory / f"{name}.txt" for name in ("first", "second", "prior"))
    for path, mean, std in ((first, 10, 0.2), (second, 10.2, 0.2), (prior, 10, 1)):
        np.savetxt(path, rng.normal(mean, std, (2000, 2)), header="a b")
    return {
        "status": [directory / "run.zarr"],
        "check": [directory / "run.zarr"],
        "inspect": [directory / "maps.toml"],
        "tension": [first, second, "--prior", prior],
        "components": [first, "--prior", prior],
    }


@pytest.fixture(scope="module")
def command_arguments(tmp_path_factory):
    return write_command_inputs(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize(("path", "parameters"), RELEASED["names"].items())
def test_name_imports_and_accepts_released_arguments(path, parameters):
    value = pkgutil.resolve_name(path)
    if parameters is not None:
        require_compatible_signature(value, parameters)


@pytest.mark.parametrize(
    "function",
    [lambda a, b=0: 0, lambda a, c=0, b=0: 0, lambda a, b, *, c=0: 0, lambda a, b=0, *, c=0, d: 0],
    ids=["removed", "reordered", "default_removed", "required_added"],
)
def test_incompatible_signature_is_detected(function):
    require_compatible_signature(lambda a, b=0, *, d=0, c=0: 0, "a b=? * c=?")
    with pytest.raises((AssertionError, TypeError)):
        require_compatible_signature(function, "a b=? * c=?")


@pytest.mark.parametrize(("command", "arguments"), RELEASED["commands"].items())
def test_command_accepts_released_flags(command, arguments):
    current = app[command].assemble_argument_collection()
    flags = {argument for argument in arguments.split() if argument.startswith("--")}
    assert flags <= {name for argument in current for name in argument.names}
    assert sum(argument.index is not None for argument in current) >= len(arguments.split()) - len(flags)


def test_config_accepts_released_keys():
    schema = Config.model_json_schema()
    expected = {f"{table}.{key}".lstrip(".") for table, keys in RELEASED["config"].items() for key in keys.split()}
    assert expected <= list_config_keys(schema, schema["$defs"])


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_output_has_released_keys(cli, command_arguments, command):
    exit_status, stdout, stderr = cli(command, *command_arguments[command], "--json")
    assert exit_status == 0, stderr
    assert set(RELEASED["json"][command]) <= list_json_keys(json.loads(stdout))


def test_results_have_released_attributes(command_arguments):
    run = lensloop.open(*command_arguments["status"])
    for name, value in {"Run": run, "Posterior": run.posterior, "simulations": run.simulations}.items():
        assert set(RELEASED["attributes"][name].split()) <= set(dir(value))
