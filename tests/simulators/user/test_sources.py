"""Discovery, digests and bundling of a simulator's files."""

import os
import shutil

import pytest

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user import digests, sources
from lensloop.simulators.user.command import check_command, find_command_files, require_output_field
from lensloop.simulators.user.discovery import find_declared_files
from lensloop.simulators.user.function import find_function_files
from lensloop.simulators.user.ledger import DependencyLedger
from lensloop.simulators.user.sandbox.workspace import Workspace
from lensloop.simulators.user.sources import Sources

FILES = {
    "code/sim.py": "import numpy, helper\nfrom pack import inner\nA, B = 'table.npy', 'calls.log'\ndef simulate(): ...",
    "code/helper.py": "",
    "code/pack/__init__.py": "",
    "code/pack/inner.py": "from . import sibling",
    "code/pack/sibling.py": "",
    "code/unused.py": "",
    "code/table.npy": "1",
    "code/calls.log": "1",
    "run/sim": "#!/bin/sh",
    "run/settings.ini": "a",
    "run/data/x.dat": "1",
}
PRIVATE_FILES = {
    ".netrc": "machine archive password dummy",
    "login.txt": "dummy4f9a",
    "archive.json": '{"key": "dummy"}',
    "data/api_key.dat": "1234",
    "../vault/pin": "1234",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def directory(tmp_path):
    write_files(tmp_path / "project", FILES)
    (tmp_path / "project/run/sim").chmod(0o755)
    return tmp_path / "project" / "run"


def test_script_discovery_finds_imports_and_named_data(directory):
    file_set = find_function_files("../code/sim.py:simulate", directory, runs_here=True)
    names = ["sim.py", "helper.py", "pack/__init__.py", "pack/inner.py", "pack/sibling.py"]
    assert file_set.required == {f"../code/{name}" for name in names}
    assert file_set.optional == {"../code/table.npy", "../code/calls.log"}


def test_discovery_finds_package_in_config_directory(directory):
    file_set = find_function_files("pack.inner:simulate", directory.parent / "code", runs_here=True)
    assert file_set.required == {"pack/__init__.py", "pack/inner.py", "pack/sibling.py"}


def test_workspace_uses_bundle_after_files_change_or_disappear(directory, tmp_path):
    command = ["./sim", "--config=settings.ini", "../code/sim.py", "{output}"]
    file_set = find_command_files(command, directory, runs_here=True) | find_declared_files(directory, ["data"])
    collected = Sources.collect(directory, file_set)
    assert collected.list_edited_files() == []
    (directory / "settings.ini").write_text("b")
    assert collected.list_edited_files() == ["settings.ini"]
    assert (Workspace(collected, tmp_path).directory / "settings.ini").read_text() == "a"
    shutil.rmtree(directory.parent)
    replica = Workspace(collected, tmp_path).directory
    assert (replica / "data/x.dat").read_text() == (replica / "../code/calls.log").read_text() == "1"
    assert (replica / "sim").stat().st_mode & 0o100
    assert collected.list_edited_files() == []


def test_files_over_bundle_limit_must_exist_on_node(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BUNDLE_BYTES", 4)
    collected = Sources.collect(directory, find_declared_files(directory, ["sim"]))
    (directory / "sim").unlink()
    with pytest.raises(SimulatorError, match="too large to ship"):
        Workspace(collected, tmp_path)


def test_private_files_are_bundled_only_if_listed(directory):
    script = f"NAMES = {[*PRIVATE_FILES, 'nz.txt', 'sim']}\ndef simulate(): ..."
    write_files(directory, PRIVATE_FILES | {"wrapper.py": script, "nz.txt": "# z n\n0.1 2e-3\n0.2 .5\n"})
    file_set = find_function_files("wrapper.py:simulate", directory, runs_here=True)
    file_set |= find_command_files(["./sim", ".netrc", "--pin=../vault/pin", "{output}"], directory, runs_here=True)
    file_set |= find_declared_files(directory, ["data"])
    collected = Sources.collect(directory, file_set)
    assert collected.describe_bundle().endswith(": data/x.dat, sim, wrapper.py, nz.txt")
    assert b"dummy" not in collected.bundle
    listed = Sources.collect(directory, file_set | find_declared_files(directory, PRIVATE_FILES))
    assert set(listed.bundled_names) >= set(PRIVATE_FILES)


def test_large_file_is_compared_by_content(directory, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_FILE_BYTES", 0)
    path, collected = directory / "data/x.dat", Sources.collect(directory, find_declared_files(directory, ["data"]))
    os.utime(path, (0, 0))
    assert collected.list_edited_files() == []
    path.unlink()
    path.write_text("2")
    assert collected.list_edited_files() == ["data/x.dat"]
    # Release 0.1.0 recorded only a size.
    assert Sources(str(directory), {"data/x.dat": "1 bytes", "sim": "1 bytes"}).list_edited_files() == ["sim"]


def test_ledger_refuses_second_content_of_file():
    ledger = DependencyLedger(Sources("/run", {"sim.py": "a", "unread.npy": "b"}, optional=("unread.npy",)))
    assert ledger.accept({"simulator": {"sim.py": "a", "unread.npy": "c", "nbody": "d"}})
    assert not ledger.accept({"summary": {"nbody": "e", "bins.txt": "f"}})
    assert not ledger.accept({"simulator": {"shells.h5": digests.MODIFIED_DURING_CALL}})
    assert ledger.dependencies == {"simulator": {"sim.py": "a", "unread.npy": "c", "nbody": "d"}}
    assert ledger.describe_changes("run.zarr").startswith("nbody, shells.h5 changed during the run")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["./sim", "{a}"], "no argument holds"),
        (["./sim", "{omegam}", "{output}"], "did you mean {omega_m}"),
        (["./sim", "{omega_m:.3f}", "{output}"], "full precision"),
        (["./missing", "{output}"], "neither in"),
        (["./sim {omega_m} > {output}"], "an item of its own"),
        (["./settings.ini", "{output}"], "not executable"),
    ],
)
def test_invalid_command_error_names_cause(directory, command, message):
    with pytest.raises(SimulatorError, match=message):
        require_output_field(command)
        check_command(command, ["omega_m"])
        find_command_files(command, directory, runs_here=True)
