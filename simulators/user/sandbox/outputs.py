"""Save what a call has written in its workspace, without making it an input of any other call."""

import contextlib
import re
import secrets
import shutil
from pathlib import Path

from lensloop.simulators.user.sandbox.workspace import Workspace
from lensloop.simulators.user.tree import OUTPUT_DIRECTORY_NAME


def export_logs(workspace: Workspace) -> None:
    """Append what was added to each log of `workspace` to the file of that name in the config's directory."""
    for path, content in workspace.take_log_entries():
        with contextlib.suppress(OSError):  # A read-only directory must not fail the simulation.
            if workspace.original.is_dir():
                _append_bytes(workspace.to_original(path), content)


def export_outputs(workspace: Workspace, seed: int, matched_row: int | None = None) -> None:
    """Move the files that a call has created or changed out of its workspace.

    A new file whose name contains the seed belongs to one call, so it keeps its path. Any other goes to the output
    directory, which no workspace replicates, and replaces an earlier call's file of that name there.

    Args:
        workspace: The workspace, after `export_logs`. Nothing is saved on a node that lacks the config's directory.
        seed: The call's seed.
        matched_row: The call's row, if other points have its seed. Files that are named by that seed then go to the
            output directory's `row_ROW`, so that no point replaces or reads another's.
    """
    for path in workspace.list_written_files():
        name, target = workspace.get_name(str(path)), workspace.to_original(path)
        with contextlib.suppress(OSError):  # A read-only directory must not fail the simulation.
            if not workspace.original.is_dir():
                return
            parts = ["_" if part == ".." else part for part in Path(name).parts]
            is_named_by_seed = re.search(rf"(?<!\d)0*{seed}(?!\d)", name)
            if is_named_by_seed and matched_row is not None:
                target = workspace.original.joinpath(OUTPUT_DIRECTORY_NAME, f"row_{matched_row}", *parts)
            elif target.exists() or not is_named_by_seed:
                target = workspace.original.joinpath(OUTPUT_DIRECTORY_NAME, *parts)
            if path.suffix == ".log" and str(path) not in workspace:
                # A shell's `>>` cannot be told from `>`, and only appending loses nothing in either case.
                _append_bytes(target, path.read_bytes())
            else:
                _move_atomically(path, target)


def _append_bytes(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("ab") as file:
        file.write(content)


def _move_atomically(source: Path, target: Path) -> None:
    """Move through a temporary name, since a move between file systems is a copy and workers share `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        shutil.move(source, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
