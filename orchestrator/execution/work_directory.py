"""The files of unfinished rows, which outlive a driver: checkpoints, and the records of batch jobs.

NAME.ID.work/          the root, one for each store
  lensloop-work.json   which configs the files belong to
  stop                 asks the driver to stop
  GENERATION/          replaced when the simulator changes, so that no checkpoint reaches another simulator
    ROW/checkpoint/
    ROW/jobs/
"""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lensloop.orchestrator.errors import InputError
from lensloop.simulators.user.tree import WORK_DIRECTORY_MARKER

SAMPLE_COUNT, SAMPLE_BYTES = 16, 2**16
"""A checkpoint file is compared by its size and by this many evenly spaced blocks, since it may hold terabytes."""


@dataclass(frozen=True)
class WorkDirectory:
    """One generation of a run's work directory."""

    path: Path

    @staticmethod
    def get_root(parent: Path, name: str, identity: Any) -> Path:
        """Return the root's path.

        Args:
            parent: The directory that holds it.
            name: The start of its name.
            identity: JSON values that distinguish this run from every other.
        """
        run_id = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
        return parent.absolute() / f"{name}.{run_id}.work"

    @property
    def root(self) -> Path:
        return self.path.parent

    @property
    def run_id(self) -> str:
        return self.root.name.split(".")[-2]

    @property
    def stop_file(self) -> Path:
        return self.root / "stop"

    def create(self, state: dict[str, int]) -> None:
        """Create the directory if it is missing, withdraw any request to stop, and save the JSON values `state`."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.root.stat().st_uid != os.geteuid():  # Its files are unpickled and executed.
                raise PermissionError(errno.EPERM, "it belongs to another user")
            self.path.mkdir(exist_ok=True)
            write_file_atomically(self.root / WORK_DIRECTORY_MARKER, json.dumps(state).encode())
            self.stop_file.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot create {self.root}: {error.strerror}; set simulator.work_directory to a writable directory"
            ) from None

    def get_row_directory(self, row: int) -> Path:
        """Return the directory of all files of the row with index `row`."""
        return self.path / str(row)

    def get_checkpoint_directory(self, row: int) -> Path:
        """Return the directory that the simulator of the row with index `row` writes."""
        return self.get_row_directory(row) / "checkpoint"

    def list_rows(self) -> list[int]:
        """Return the indices of the rows that have files."""
        return sorted(int(path.name) for path in self.path.glob("*") if path.name.isdecimal())

    def compute_checkpoint_digest(self, row: int) -> str:
        """Return a digest of the checkpoint of `row`, or "" if it is empty. Rewriting a file does not change it."""
        digest, has_files = hashlib.sha256(), False
        for path in sorted(filter(Path.is_file, self.get_checkpoint_directory(row).rglob("*"))):
            with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
                size, has_files = os.fstat(file.fileno()).st_size, True
                digest.update(os.fsencode(f"{path}\0{size}\0"))
                for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLE_COUNT)):
                    digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
        return digest.hexdigest() if has_files else ""

    def remove_rows(self, rows: Iterable[int]) -> None:
        """Remove the files of the rows with the indices `rows`."""
        self.remove_paths(map(self.get_row_directory, rows))

    def remove_paths(self, paths: Iterable[Path]) -> None:
        """Move the directories `paths` aside, and delete them in the background, since that can take minutes."""
        moved_paths = []
        for path in paths:
            with contextlib.suppress(OSError):  # The next driver removes what remains.
                moved_paths.append(path.rename(self.root / f"deleted-{secrets.token_hex(8)}"))

        def delete_moved_paths() -> None:
            for path in moved_paths:
                shutil.rmtree(path, ignore_errors=True)

        if moved_paths:
            threading.Thread(target=delete_moved_paths, daemon=True).start()

    def remove_root(self) -> None:
        """Delete every file of the run, and wait for that."""
        shutil.rmtree(self.root, ignore_errors=True)


def resolve_parent_directory(config_directory: str | Path, setting: str | None) -> Path:
    """Return the directory that `setting`, the value of `simulator.work_directory`, names from `config_directory`."""
    if "$" in (expanded := os.path.expandvars(setting or ".")):
        raise InputError(f"simulator.work_directory = {setting!r} names an environment variable that is not set")
    return Path(config_directory) / Path(expanded).expanduser()


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write `content` durably to `path`, so that a reader finds all of it or the previous file."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
