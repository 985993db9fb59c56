"""The config and API references agree with the schema and the signatures, in both directions."""

import annotationlib
import dataclasses
import inspect
import pkgutil
import re
import tomllib
import typing
from collections import defaultdict

import pytest
from pydantic import BaseModel, create_model
from pydantic_core import PydanticUndefined, to_jsonable_python

import lensloop
from lensloop.orchestrator.config.schema.root import Config
from lensloop.orchestrator.config.schema.simulator import SIMULATOR_KINDS
from lensloop.simulators.registry import MODELS, SUMMARIES
from tests.support import cases

CONFIG_PAGE = (cases.ROOT / "docs/config.md").read_text()
API_PAGE = (cases.ROOT / "docs/api.md").read_text()

# Their presence selects a settings class, so that class's own default or requirement never applies.
SELECTOR_KEYS = {f"simulator.{key}" for key in (*SIMULATOR_KINDS, "output")}
TABLE_NAMES = {"parameters": "parameters.NAME", "cheap_simulator": "simulator"}
RESULT_CLASSES = {
    "Class `Run`": "orchestrator.results:Run",
    "Class `Posterior`": "learners.posterior.stored:Posterior",
    "Class `Likelihood`": "learners.analysis.likelihood:Likelihood",
    "Class `Inspection`": "orchestrator.inspection:Inspection",
    "Class `Imported`": "orchestrator.suites.manual_batches:Imported",
    "Class `Constraints`": "orchestrator.interpret.constraints:Constraints",
    "Class `ChainSamples`": "orchestrator.interpret.overlay:ChainSamples",
    "Class `Tension`": "orchestrator.interpret.tension:Tension",
    "Class `Combination`": "orchestrator.interpret.combination:Combination",
    "The result of `components`": "orchestrator.interpret.components:Constraints",
}


def find_models(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in typing.get_args(annotation) for model in find_models(argument)]


def collect_schema_defaults(model, prefix=""):
    """Yield each dotted key with its default. A key of several settings classes is yielded for each."""
    registry = {"simulator.": MODELS, "summaries.": SUMMARIES}.get(prefix, {})
    for name, field in model.model_fields.items():
        key, tables = prefix + name, find_models(field.annotation)
        if name in registry and registry[name].settings_class:
            tables = [type(registry[name].parse_table({}))]
        for table in tables:
            yield from collect_schema_defaults(table, TABLE_NAMES.get(key, key) + ".")
        if not tables:
            yield key, None if key in SELECTOR_KEYS else field.get_default(call_default_factory=True)


def parse_documented_defaults(page):
    """Return the Default cell of each dotted key. A table's first header cell names the config tables of its keys."""
    cells = {}
    for header, rows in re.findall(r"^\| (.*) \| Default \| Meaning \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        prefixes = [f"{table}." for table in re.findall(r"`\[(.*?)\]`", header)] or [""]
        for names, cell in re.findall(r"^\| (.*?) \| (.*?) \| .+ \|$", rows, re.MULTILINE):
            for key in (prefix + name for prefix in prefixes for name in re.findall(r"`(\w+)`", names)):
                assert key not in cells, f"{key} has two rows"
                cells[key] = cell
    return cells


def is_default_documented(cell, defaults):
    """A literal default is TOML in backticks. None, which is absent or computed later, is described in words."""
    if defaults == [PydanticUndefined]:
        return cell == "required"
    if defaults == [None]:
        return cell != "required" and not re.fullmatch(r"`[^`]*`", cell)
    values = [tomllib.loads(f"value = {literal}")["value"] for literal in re.findall(r"`(.*?)`", cell)]
    expected = to_jsonable_python(defaults)
    return len(values) == len(expected) and all(value in values for value in expected)


def find_config_mismatches(page, schema):
    defaults, cells = defaultdict(list), parse_documented_defaults(page)
    for key, default in collect_schema_defaults(schema):
        if default not in defaults[key]:
            defaults[key].append(default)
    shared_keys = cells.keys() & defaults.keys()
    return (cells.keys() ^ defaults.keys()) | {
        key for key in shared_keys if not is_default_documented(cells[key], defaults[key])
    }


def test_config_reference_matches_schema():
    assert find_config_mismatches(CONFIG_PAGE, Config) == set()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("| `cut_off` | `300` |", "| `cut_off` | `30` |", {"simulator.cut_off"}),
        ("| `cut_off` |", "| `cutoff` |", {"simulator.cut_off", "simulator.cutoff"}),
        ("| `time` | required |", "| `time` | none |", {"simulator.slurm.time"}),
        ("| `tolerance` | none |", "| `tolerance` | `0.3` |", {"budget.tolerance"}),
    ],
)
def test_incorrect_config_row_is_detected(old, new, expected):
    assert find_config_mismatches(CONFIG_PAGE.replace(old, new), Config) == expected


def test_undocumented_config_key_is_detected():
    schema = create_model("ExtendedConfig", __base__=Config, extra_key=(int, 1))
    assert find_config_mismatches(CONFIG_PAGE, schema) == {"extra_key"}


def get_parameters(function):
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]


def format_call(name, function):
    return name + str(inspect.Signature(get_parameters(function))).replace("'", '"')


def parse_api_entries():
    return dict(re.findall(r"^### (.*)\n\n((?:(?!#).*\n)*)", API_PAGE, re.MULTILINE))


def list_public_names(predicate):
    return [name for name in dir(lensloop) if predicate(getattr(lensloop, name))]


def test_api_reference_has_one_entry_for_each_public_name():
    expected = [f"`{name}`" for name in list_public_names(inspect.isfunction)] + list(RESULT_CLASSES)
    assert sorted(re.findall(r"^### (.*)", API_PAGE, re.MULTILINE)) == sorted(expected)
    assert {f"Class `{name}`" for name in list_public_names(inspect.isclass)} <= RESULT_CLASSES.keys()
    assert all(f"`lensloop.{name}`" in API_PAGE for name in list_public_names(lambda value: isinstance(value, tuple)))


def test_function_entries_have_signature_parameters_and_errors():
    entries = parse_api_entries()
    for name in list_public_names(inspect.isfunction):
        function, entry = getattr(lensloop, name), entries[f"`{name}`"]
        assert entry.startswith(f"`{format_call(name, function)}`")
        documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^- (.*?):", entry, re.MULTILINE)))
        assert sorted(documented) == sorted(parameter.name for parameter in get_parameters(function)), name
        assert "\nRaises " in entry, name


@pytest.mark.parametrize("heading", RESULT_CLASSES)
def test_class_entry_matches_members(heading):
    result_class = pkgutil.resolve_name(f"lensloop.{RESULT_CLASSES[heading]}")
    members = {
        format_call(name, member) if inspect.isfunction(member) else name
        for name, member in vars(result_class).items()
        if not name.startswith("_")
    }
    if dataclasses.is_dataclass(result_class):
        members |= {field.name for field in dataclasses.fields(result_class)}
    first_cells = re.findall(r"^\| (`.*?) \|", parse_api_entries()[heading], re.MULTILINE)
    documented = set(re.findall(r"`(.*?)`", "".join(first_cells)))
    # The other classes also have members that only the package uses.
    assert documented == members if result_class is lensloop.Run else documented and documented <= members
