"""A private replica of the config's directory, which every call finds in the same state.

Files are copies, so a write reaches neither the user's file nor another worker, and an edit of the user's file does not
reach the simulator. What is too large to copy is a symbolic link. Access times show which files a call has read,
whichever process read them.
"""

import contextlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.digests import MODIFIED_DURING_CALL, compute_digest, get_signature
from lensloop.simulators.user.sources import FileCopy, Sources
from lensloop.simulators.user.tree import scan_tree

MAX_COPY_BYTES = 2**29
_UNREAD_NS = 10**9
"""An access time before any modification time, which `relatime` mounts therefore update on the next read."""


@dataclass
class _File:
    source: Path
    copy: FileCopy | None = None
    """The content, if it does not come from `source`."""
    is_link: bool = False
    digest: str = ""
    state: tuple[int, ...] = ()
    source_signature: str = ""
    is_new: bool = False
    """Whether `add_log` created it during the present call."""


class Workspace:
    """The replica lies at the original's absolute path under `root`, so that `..` leads where it does there."""

    def __init__(self, sources: Sources, scratch: Path) -> None:
        """Replicate the directory of `sources`, with their bundle and snapshot, under the directory `scratch`."""
        sources.require_unbundled_files()
        self.root = Path(tempfile.mkdtemp(dir=scratch)).resolve()
        self.original = Path(sources.directory).resolve()
        self.directory = self.to_replica(self.original)
        self._recorded_digests = {
            name: digest
            for digests in (sources.hashes, *sources.dependencies.values())
            for name, digest in digests.items()
        }
        self.read_paths: set[str] = set()
        """The files that any call has read, which are therefore inputs and not logs."""
        self._files: dict[str, _File] = {}
        self._directories: dict[str, set[str]] = {}
        self._links: dict[str, Path] = {}
        try:
            self.has_access_times = self._probe_access_times()
            self._replicate_tree(sources, scratch)
        except OSError as error:
            raise SimulatorError(
                f"cannot copy {self.original} to {scratch}: {error}; set simulator.scratch to a larger directory"
            ) from None

    def __contains__(self, path: str) -> bool:
        return path in self._files

    def to_replica(self, original_path: Path) -> Path:
        """Return the path in the workspace that corresponds to the absolute `original_path`."""
        return self.root / original_path.relative_to("/")

    def to_original(self, path: str | Path) -> Path:
        """Return the path outside the workspace that corresponds to the absolute `path`."""
        return "/" / Path(path).relative_to(self.root) if Path(path).is_relative_to(self.root) else Path(path)

    def get_name(self, path: str) -> str:
        """Return the name by which a store knows the absolute `path`: relative, if it lies in the workspace."""
        return os.path.relpath(path, self.directory) if Path(path).is_relative_to(self.root) else path

    def get_digest(self, path: str) -> str:
        """Return the digest of the content that the workspace's file `path` had when the call started."""
        file = self._files[path]
        if not file.is_link:
            return file.digest
        if get_signature(file.source) != file.source_signature:
            return MODIFIED_DURING_CALL
        return compute_digest(file.source, self._recorded_digests.get(self.get_name(path), ""))

    def is_accessed(self, path: str) -> bool:
        """Return whether the access time of the workspace's file `path` shows a read since it was marked unread."""
        try:
            return self.has_access_times and os.lstat(path).st_atime_ns != _UNREAD_NS
        except OSError:
            return False

    def mark_unread(self, path: str) -> None:
        """Reset the access time of the file or link `path`."""
        os.utime(path, ns=(_UNREAD_NS, os.lstat(path).st_mtime_ns), follow_symlinks=False)

    def take_accessed_paths(self) -> list[str]:
        """Return the files that were read since they were marked unread, and mark them again."""
        paths = list(filter(self.is_accessed, self._files))
        for path in paths:
            self.mark_unread(path)
        return paths

    def detach_link(self, path: str, *, keep_content: bool) -> None:
        """Turn a link at `path` into a file of the workspace before a write; an empty one unless `keep_content`."""
        if (file := self._files.get(path)) and file.is_link and Path(path).is_symlink():
            Path(path).unlink()
            if keep_content:
                shutil.copy(file.source, path)
                self.mark_unread(path)

    def adopt_changes(self) -> None:
        """Make the present state the one that `reset` restores. It includes what the simulator wrote on import."""
        previous_directories = set(self._directories)
        backup_directory = Path(tempfile.mkdtemp(dir=self.root.parent))
        for index, path in enumerate(self._list_written_paths()):
            self._files.pop(str(path), None)
            if not _is_real_directory(path.parent):
                continue
            if path.is_symlink():
                self._links[str(path)] = path.readlink()
            elif path.is_dir():
                self._directories[str(path)] = set()
            elif path.is_file():
                # No digest: it is the simulator's own product, and no input.
                backup = Path(shutil.copy2(path, backup_directory / str(index)))
                self.mark_unread(str(path))
                self._files[str(path)] = _File(backup, state=_get_state(path))
        self._record_listings()
        for directory in previous_directories - self._directories.keys():
            if Path(directory).is_symlink():
                self._links[directory] = Path(directory).readlink()
        self._files = {path: file for path, file in self._files.items() if str(Path(path).parent) in self._directories}
        self._links = {path: link for path, link in self._links.items() if str(Path(path).parent) in self._directories}

    def add_log(self, path: str) -> None:
        """Create `path` before it is opened for appending, if it is new, so that its access time shows any read."""
        if path not in self._files and str(Path(path).parent) in self._directories and not os.path.lexists(path):
            file = _File(self.to_original(path), FileCopy(b"", 0o644), is_new=True)
            Path(path).touch()
            self.mark_unread(path)
            file.state = _get_state(path)
            self._files[path] = file

    def take_log_entries(self) -> list[tuple[Path, bytes]]:
        """Return each log with the bytes that were appended to it, and remove those from the workspace.

        A log is a file that has grown at its end, and that no call has read. It is truncated in place, since a
        logging handler keeps it open between calls.
        """
        entries = []
        for path, file in list(self._files.items()):
            is_new, file.is_new = file.is_new, False
            if content := self._read_appended_bytes(path, file):
                _, _, size, modified_ns = file.state
                os.truncate(path, size)
                os.utime(path, ns=(_UNREAD_NS, modified_ns))
                self._directories[os.path.dirname(path)].add(os.path.basename(path))  # noqa: PTH119, PTH120
                # A handle that is not in append mode keeps its offset, and so leaves a hole.
                entries.append((Path(path), content.lstrip(b"\0")))
            elif is_new:
                del self._files[path]
        return entries

    def list_written_files(self) -> list[Path]:
        """Return the regular files that were created or changed since the last `reset`."""
        return [path for path in self._list_written_paths() if path.is_file() and path.resolve() == path]

    def reset(self) -> None:
        """Remove what a call created, and restore what it changed or removed."""
        modified = []
        for directory in sorted(self._directories):  # Parents first, so that no link in their place is followed.
            if not _is_unmodified_directory(directory):
                modified.append(directory)
                if Path(directory).is_symlink() or not Path(directory).is_dir():
                    _remove_path(Path(directory))
                    Path(directory).mkdir(parents=True)
        for path in list(self._list_created_paths()):
            _remove_path(path)
        for name, file in self._files.items():
            if _get_state(name) != file.state:
                modified.append(os.path.dirname(name))  # noqa: PTH120
                self._materialize_file(Path(name), file)
            elif file.is_link:
                file.source_signature = get_signature(file.source)
        for name, target in self._links.items() if modified else ():
            if not Path(name).is_symlink():
                _remove_path(Path(name))
                Path(name).symlink_to(target)
        for directory in modified:
            os.utime(directory, ns=(_UNREAD_NS, _UNREAD_NS))

    def _replicate_tree(self, sources: Sources, scratch: Path) -> None:
        copies = {
            Path(os.path.normpath(self.original / name)): copy
            for name, copy in {**sources.snapshot, **sources.read_bundle()}.items()
        }
        roots = {self.original, *(path.parent for path in copies)}
        tree = scan_tree(roots, scratch)
        ancestors = {parent for root in roots for parent in root.parents}.difference(tree.directories)
        for directory in {*roots, *ancestors, *tree.directories}:
            self.to_replica(directory).mkdir(parents=True, exist_ok=True)
            self._directories[str(self.to_replica(directory))] = set()
        # Every core of the node may hold a worker, and the simulator needs space too.
        free_bytes = min(MAX_COPY_BYTES, shutil.disk_usage(scratch).free // (4 * (os.cpu_count() or 1)))
        files = {path: _File(path, copy) for path, copy in copies.items()}
        for path in sorted(tree.files.keys() - files.keys(), key=tree.files.__getitem__):
            free_bytes -= tree.files[path]
            files[path] = _File(path, is_link=free_bytes < 0)
        files |= {path: _File(path, is_link=True) for path in tree.links if path.is_file()}
        for path, file in files.items():
            self._files[str(self.to_replica(path))] = file
            self._materialize_file(self.to_replica(path), file)
        links = list(tree.links)
        for ancestor in ancestors:
            with contextlib.suppress(OSError):  # It may be absent on this node, or not listable.
                links += ancestor.iterdir()
        for path in links:
            if not os.path.lexists(replica := self.to_replica(path)):
                replica.symlink_to(path)
                self._links[str(replica)] = path
        self._record_listings()

    def _materialize_file(self, path: Path, file: _File) -> None:
        is_input = not file.state or bool(file.digest)
        _remove_path(path)
        if file.copy:
            path.write_bytes(file.copy.content)
            path.chmod(file.copy.mode | 0o600)
            # Build tools compare modification times.
            os.utime(path, ns=(_UNREAD_NS, file.source.stat().st_mtime_ns if file.source.exists() else _UNREAD_NS))
        elif not file.is_link:
            try:
                shutil.copy2(file.source, path)
            except FileNotFoundError, PermissionError:
                file.is_link = True
                path.unlink(missing_ok=True)
        if file.is_link:
            path.symlink_to(file.source)
            file.source_signature = get_signature(file.source)
        elif is_input:
            file.digest = compute_digest(path).partition("@")[0]
        self.mark_unread(str(path))
        file.state = _get_state(path)

    def _record_listings(self) -> None:
        for directory in list(self._directories):
            if _is_real_directory(Path(directory)):
                self._directories[directory] = set(os.listdir(directory))  # noqa: PTH208
                os.utime(directory, ns=(_UNREAD_NS, _UNREAD_NS))
            else:
                del self._directories[directory]

    def _read_appended_bytes(self, path: str, file: _File) -> bytes:
        """Return what follows the initial content of `file` at `path`; nothing if it was read or otherwise changed."""
        if file.is_link or path in self.read_paths or (state := _get_state(path)) == file.state:
            return b""
        size = file.state[2]
        if state[:2] != file.state[:2] or state[2] <= size or not _is_real_directory(Path(path).parent):
            return b""
        with (
            contextlib.suppress(OSError),
            Path(path).open("rb") as current,
            io.BytesIO(file.copy.content) if file.copy else file.source.open("rb") as initial,
        ):
            if current.read(size) == initial.read(size):
                return current.read()
        return b""

    def _list_written_paths(self) -> list[Path]:
        paths = [Path(path) for path, file in self._files.items() if _get_state(path) != file.state]
        for created in list(self._list_created_paths()):
            paths += [created, *(() if created.is_symlink() else created.rglob("*"))]
        return paths

    def _list_created_paths(self) -> Iterator[Path]:
        for directory, names in self._directories.items():
            if not _is_unmodified_directory(directory) and _is_real_directory(Path(directory)):
                yield from (p for p in Path(directory).iterdir() if p.name not in names and p.name != "__pycache__")

    def _probe_access_times(self) -> bool:
        with tempfile.NamedTemporaryFile(dir=self.root.parent) as probe:
            Path(probe.name).write_bytes(b"probe")
            self.mark_unread(probe.name)
            Path(probe.name).read_bytes()
            return os.lstat(probe.name).st_atime_ns != _UNREAD_NS


def _get_state(path: str | Path) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def _is_unmodified_directory(path: str) -> bool:
    state = _get_state(path)
    return bool(state) and stat.S_ISDIR(state[1]) and state[3] == _UNREAD_NS


def _is_real_directory(path: Path) -> bool:
    """Return whether `path` is a directory that is reached through no link, and so lies in the workspace."""
    return path.is_dir() and path.resolve() == path


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
