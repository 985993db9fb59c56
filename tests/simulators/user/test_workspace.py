"""The private replica of the config's directory."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.simulators.user.digests import MODIFIED_DURING_CALL
from lensloop.simulators.user.sandbox import workspace as workspace_module
from lensloop.simulators.user.sandbox.workspace import Workspace
from lensloop.simulators.user.sources import Sources

FILES = {"params.ini": "1", "data/nz.txt": "2", "data/deep/cl.txt": "3"}


def create_workspace(parent):
    for name, text in FILES.items():
        (parent / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / "run" / name).write_text(text)
    (parent / "scratch").mkdir()
    return Workspace(Sources(str(parent / "run")), parent / "scratch")


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([*FILES, "data", "data/deep", "new", "out/a/b"])), max_size=5))
def test_reset_undoes_any_writes_and_original_is_unchanged(operations):
    with tempfile.TemporaryDirectory() as parent:
        workspace = create_workspace(Path(parent))
        for is_write, name in operations:
            path = workspace.directory / name
            shutil.rmtree(path, ignore_errors=True)
            if not any(ancestor.is_file() for ancestor in path.parents):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("9") if is_write else path.unlink(missing_ok=True)
        workspace.reset()
        assert read_files(workspace.directory) == read_files(workspace.original) == FILES


def test_reset_does_not_follow_link_that_replaced_directory(tmp_path):
    workspace = create_workspace(tmp_path)
    (workspace.original / "data/later").write_text("4")
    shutil.rmtree(workspace.directory / "data")
    (workspace.directory / "data").symlink_to(workspace.original / "data")
    workspace.reset()
    assert read_files(workspace.directory) == FILES
    assert read_files(workspace.original) == FILES | {"data/later": "4"}


def test_file_over_copy_limit_is_linked_and_detached_on_write(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace_module, "MAX_COPY_BYTES", 0)
    workspace = create_workspace(tmp_path)
    path = workspace.directory / "params.ini"
    assert path.is_symlink()
    workspace.detach_link(str(path), keep_content=True)
    assert path.read_text() == "1"
    path.write_text("overwritten")
    workspace.reset()
    assert read_files(workspace.directory) == read_files(workspace.original) == FILES
    (workspace.original / "params.ini").write_text("edited")
    assert workspace.get_digest(str(path)) == MODIFIED_DURING_CALL


def test_access_times_show_only_files_read(tmp_path):
    workspace = create_workspace(tmp_path)
    if not workspace.has_access_times:
        pytest.skip("the temporary directory is mounted with noatime")
    os.system(f"cd '{workspace.directory}' && ls -R . && cat data/nz.txt && echo 1 >> params.ini")
    assert list(map(workspace.get_name, workspace.take_accessed_paths())) == ["data/nz.txt"]
    assert workspace.take_accessed_paths() == []
