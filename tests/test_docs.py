"""The manual's examples work as they are printed. test_results.py runs those that need the real learner."""

import re
import tomllib

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.cli import app
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config_loading import load_config
from lensloop.storage.layout import COLUMNS, Manifest
from tests.support import cases, doc_examples

DOCS = cases.ROOT / "docs"


@pytest.fixture
def project(tmp_path, monkeypatch, stub_learner):
    """The working directory, as `lensloop init` leaves it."""
    monkeypatch.chdir(tmp_path)
    cases.replace_text(lensloop.init(tmp_path), "simulations = 256", "simulations = 16")
    return tmp_path


@pytest.mark.parametrize("page", ["clusters.md", "own-simulator.md", "suites.md", "survey-data.md", "tutorial.md"])
def test_documented_command_lines_parse(page):
    commands = [
        command for block in doc_examples.read_code_blocks(page, "sh") for command in doc_examples.parse_commands(block)
    ]
    assert commands
    for command in commands:
        app.parse_args(command, exit_on_error=False, print_error=False)


def test_example_config_and_fragments_load(project):
    full_config, *fragments = doc_examples.read_code_blocks("config.md", "toml")
    (project / "run.toml").write_text(full_config)
    np.savetxt("observed.txt", np.ones(12))
    assert load_config("run.toml").config.space.fixed == {"h": 0.7}
    for fragment in (
        fragments
        + doc_examples.read_code_blocks("own-simulator.md", "toml")
        + doc_examples.read_code_blocks("clusters.md", "toml")
    ):
        assert parse_config(tomllib.loads(full_config) | tomllib.loads(fragment)).simulator


def test_simulate_and_manual_batch_examples_run(project, cli):
    simulate_commands = doc_examples.parse_commands(doc_examples.read_code_blocks("own-simulator.md", "sh")[0])
    manual_commands = doc_examples.parse_commands(doc_examples.read_code_blocks("suites.md", "sh")[1])
    assert cli(*simulate_commands[0])[0] == 0
    assert np.load("one.npz")["summary"].shape == (1, 12)
    assert cli(*manual_commands[0])[0] == 0
    header, *rows = (project / "batch.txt").read_text().splitlines()
    vectors = np.random.default_rng(0).random((len(rows), 12))
    np.savetxt("results.txt", np.c_[np.loadtxt(rows), vectors], header=header + "".join(f" x{i}" for i in range(12)))
    assert cli(*manual_commands[1])[0] == 0
    assert "Finished" in cli(*manual_commands[0])[1]


def test_links_resolve_to_files_and_headings():
    def list_anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in (*cases.ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{page.name}: {name}#{anchor}"


@pytest.mark.parametrize(
    "index", [cases.ROOT / "README.md", DOCS / "benchmarks/README.md"], ids=["manual", "benchmarks"]
)
def test_index_links_to_every_page(index):
    pages = set((DOCS if index.parent == cases.ROOT else index.parent).glob("*.md")) - {index}
    assert pages <= {index.parent / name for name in re.findall(r"\]\(([^)#]+)\)", index.read_text())}


def test_commands_and_arrays_are_documented():
    def list_code_names(page):
        return set(re.findall(r"`(\w+)", (DOCS / page).read_text()))

    assert {name for name in app if name[0] != "-" and app[name].show} <= list_code_names("commands.md")
    assert {*COLUMNS, *Manifest.__dataclass_fields__} <= list_code_names("store.md")


def test_repository_paths_in_docs_exist():
    text = "".join(page.read_text() for page in (cases.ROOT / "README.md", *DOCS.rglob("*.md")))
    paths = re.findall(r"[` ]((?:benchmarks|configs|learners|simulators|storage|tests)/[\w/.-]+\.\w+)", text)
    modules = re.findall(r"-m (benchmarks[\w.]+)", text)
    paths += [module.replace(".", "/") + ".py" for module in modules if not module.endswith("NAME")]
    assert paths
    assert [path for path in paths if not (cases.ROOT / path).exists()] == []
