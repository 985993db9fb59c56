"""The files of a user's simulator: their digests, and the copies that reach the workers."""

import dataclasses
import hashlib
import io
import os
import stat
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.digests import compute_digest, is_same_content
from lensloop.simulators.user.discovery import SourceFileSet, is_file, is_private_name
from lensloop.simulators.user.tree import scan_tree

MAX_BUNDLE_BYTES = 2**26
MAX_SNAPSHOT_BYTES = 2**25
MAX_LISTED_NAMES = 40

type Dependencies = dict[str, dict[str, str]]
"""Digests by stage (`simulator`, `summary` or `cheap_simulator`) and file name."""


class FileCopy(NamedTuple):
    content: bytes
    mode: int


@dataclass(frozen=True)
class Sources:
    """A simulator's files as they were when a config was read. Names are relative to `directory`, or absolute."""

    directory: str
    hashes: dict[str, str] = field(default_factory=dict)
    """The digests of the files that were found without running the simulator."""
    bundle: bytes = b""
    """The zip archive that a store keeps; empty if the files exceed `MAX_BUNDLE_BYTES`."""
    optional: tuple[str, ...] = ()
    """The keys of `hashes` that are part of the simulator's identity only once they are among `dependencies`."""
    dependencies: Dependencies = field(default_factory=dict)
    """The files that simulations have read or executed."""
    snapshot: Mapping[str, FileCopy] = field(default_factory=dict, compare=False, repr=False)
    """Copies that the driver holds in memory for its workers. A store never keeps them."""
    functions: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    """The pickled functions of a dict config, by the value that stands for each. A store never keeps them."""

    @classmethod
    def collect(cls, directory: Path, file_set: SourceFileSet) -> Self:
        """Hash and bundle the files of `file_set`, whose names are relative to `directory`."""
        names = sorted(file_set.bundled & file_set.required)
        free_bytes = MAX_BUNDLE_BYTES - sum((directory / name).stat().st_size for name in names)
        optional = _select_smallest(directory, file_set.optional - file_set.required, free_bytes)
        hashes = {name: compute_digest(directory / name) for name in sorted([*file_set.required, *optional])}
        bundle = b"" if free_bytes < 0 else _pack_bundle(directory, names + optional)
        return cls(str(directory), hashes, bundle, tuple(optional))

    @property
    def bundled_names(self) -> list[str]:
        return [name for name, _, _ in self._list_bundle()]

    def describe_bundle(self) -> str:
        """Return one line that lists the bundled files, or "" if there are none."""
        names = self.bundled_names
        listed = ", ".join(names[:MAX_LISTED_NAMES])
        if len(names) > MAX_LISTED_NAMES:
            listed += f" and {len(names) - MAX_LISTED_NAMES} more (the config record's bundled_files lists all)"
        return listed and f"Bundled into the store ({len(self.bundle) / 1e3:,.0f} kB): {listed}"

    def read_bundle(self) -> dict[str, FileCopy]:
        """Return the bundled files by name."""
        return {
            name: FileCopy(archive.read(i), i.external_attr >> 16 & 0o700) for name, archive, i in self._list_bundle()
        }

    def is_changed(self, name: str, digest: str) -> bool:
        """Return whether the file `name` has other content here than `digest`. A missing file is no change."""
        path = Path(self.directory, name)
        current_digest = self.hashes.get(name) or (compute_digest(path, digest) if is_file(path) else digest)
        return not is_same_content(digest, current_digest)

    def list_edited_files(self) -> list[str]:
        """Return the keys of `hashes` whose files now have other content."""
        on_disk = Sources(self.directory)
        return [name for name, digest in self.hashes.items() if on_disk.is_changed(name, digest)]

    def with_dependencies(self, additions: Mapping[str, Mapping[str, str]]) -> Self:
        """Return a copy whose `dependencies` are updated by `additions`."""
        merged = {stage: dict(digests) for stage, digests in self.dependencies.items()}
        for stage, digests in additions.items():
            merged.setdefault(stage, {}).update(digests)
        return dataclasses.replace(self, dependencies=merged)

    def inherit_dependencies(self, previous: Sources) -> Self:
        """Return a copy with the dependencies of `previous`, at the digests that those files have here."""

        def refresh_digest(name: str, digest: str) -> str:
            if not self.is_changed(name, digest):
                return digest
            return self.hashes.get(name) or compute_digest(Path(self.directory, name))

        dependencies = {
            stage: {name: refresh_digest(name, digest) for name, digest in digests.items()}
            for stage, digests in previous.dependencies.items()
        }
        return dataclasses.replace(self, dependencies=dependencies)

    def with_snapshot(self, *, is_local: bool) -> Self:
        """Return a copy that holds small files in memory, so that a later edit reaches no worker that starts late.

        Args:
            is_local: Whether all workers run on this machine. If not, only known dependencies that lie in the
                config's directory and are not private are copied, since the snapshot crosses the network.
        """
        if not self.hashes:
            return self
        directory = Path(self.directory)
        names = {name for digests in (self.hashes, *self.dependencies.values()) for name in digests}
        if is_local:
            names = {name for name in names if not Path(name).is_absolute()}
            names |= {os.path.relpath(path, directory) for path in scan_tree([directory]).files}
        else:
            names = {name for name in names if not name.startswith(("/", "..")) and not is_private_name(name)}
        paths = {name: directory / name for name in names.difference(self.bundled_names)}
        readable = [name for name, path in paths.items() if is_file(path) and os.access(path, os.R_OK)]
        snapshot = {
            name: FileCopy(paths[name].read_bytes(), paths[name].stat().st_mode & 0o700)
            for name in _select_smallest(directory, readable, MAX_SNAPSHOT_BYTES)
        }
        return dataclasses.replace(self, snapshot=snapshot)

    def with_bundle_hashed(self) -> Self:
        """Return a copy in which every bundled file has a digest, which release 0.1.0 did not record for all."""
        unhashed = {name: copy for name, copy in self.read_bundle().items() if name not in self.hashes}
        hashes = {name: hashlib.sha256(copy.content).hexdigest() for name, copy in unhashed.items()}
        optional = tuple(name for name, copy in unhashed.items() if not copy.mode & stat.S_IXUSR)
        return dataclasses.replace(self, hashes=self.hashes | hashes, optional=self.optional + optional)

    def require_unbundled_files(self) -> None:
        """Raise `SimulatorError` if a hashed file with a relative name is neither shipped nor unchanged on disk."""
        for name in self.hashes.keys() - {*self.bundled_names, *self.snapshot}:
            path, digest = Path(self.directory, name), self.hashes[name]
            if Path(name).is_absolute() or (is_file(path) and is_same_content(digest, compute_digest(path, digest))):
                continue
            reason = (
                "it is not bundled unless simulator.files names it"
                if self.bundle
                else f"the simulator's files are over {MAX_BUNDLE_BYTES >> 20} MB, too large to ship"
            )
            raise SimulatorError(
                f"{path} is missing or differs on this node, and {reason}; put it at the same path on every node"
            )

    def _list_bundle(self) -> Iterator[tuple[str, zipfile.ZipFile, zipfile.ZipInfo]]:
        if self.bundle:
            with zipfile.ZipFile(io.BytesIO(self.bundle)) as archive:
                base = "/" + "_/" * archive.comment.count(b"/")
                for info in archive.infolist():
                    # A store is untrusted input: anchoring at "/" keeps a name from climbing above the archive.
                    yield os.path.relpath(os.path.normpath(f"/{info.filename}"), base), archive, info


def _select_smallest(directory: Path, names: Iterable[str], max_bytes: int) -> list[str]:
    """Return the smallest of the files `names` that total at most `max_bytes`."""
    selected = []
    for size, name in sorted(((directory / name).stat().st_size, name) for name in names):
        if (max_bytes := max_bytes - size) >= 0:
            selected.append(name)
    return selected


def _pack_bundle(directory: Path, names: list[str]) -> bytes:
    # Names may start with "..", so the config's directory lies that many levels down in the archive.
    base = "_/" * max((Path(name).parts.count("..") for name in names), default=0)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        archive.comment = base.encode()
        for name in names:
            archive.write(directory / name, os.path.normpath(base + name))
    return buffer.getvalue()
