"""List the part of a directory tree that a workspace replicates."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

MAX_TREE_ENTRIES = 5000
"""A workspace checks each entry after each call, at about 7 µs an entry."""
MAX_DIRECTORY_ENTRIES = 1000
OUTPUT_DIRECTORY_NAME = "lensloop-outputs"
"""Holds what calls have written. It is never replicated, so that no call reads another's files."""
WORK_DIRECTORY_MARKER = "lensloop-work.json"
_OPAQUE_MARKERS = {"zarr.json", "pyvenv.cfg", "conda-meta", WORK_DIRECTORY_MARKER}
"""Entries that identify a store, a Python environment or a run's work directory."""


@dataclass
class Tree:
    """Absolute paths, with each directory before its contents."""

    directories: list[Path] = field(default_factory=list)
    files: dict[Path, int] = field(default_factory=dict)
    """Regular files and their sizes in bytes."""
    links: list[Path] = field(default_factory=list)
    """What is not replicated: large or hidden directories, stores, environments and special files."""


def scan_tree(roots: Iterable[Path], excluded: Path | None = None) -> Tree:
    """List directories breadth first, up to `MAX_TREE_ENTRIES` entries.

    Args:
        roots: Directories that are listed whatever their size, if they exist.
        excluded: A directory that is never entered.
    """
    tree, queue = Tree(), deque(sorted(set(roots)))
    forced = set(queue)
    visited = {path.resolve() for path in (*forced, *filter(None, [excluded]))}
    while queue:
        directory = queue.popleft()
        limit = min(MAX_DIRECTORY_ENTRIES, MAX_TREE_ENTRIES - len(tree.files) - len(tree.directories))
        try:
            with os.scandir(directory) as iterator:
                entries = list(itertools.islice(iterator, None if directory in forced else max(limit, 0) + 1))
        except OSError:
            tree.links += [directory] * (directory not in forced)
            continue
        if directory not in forced and (len(entries) > limit or any(e.name in _OPAQUE_MARKERS for e in entries)):
            tree.links.append(directory)
            continue
        tree.directories.append(directory)
        for entry in sorted(entries, key=lambda entry: entry.name):
            if (path := directory / entry.name) in forced or entry.name in ("__pycache__", OUTPUT_DIRECTORY_NAME):
                continue
            with contextlib.suppress(OSError):  # The entry has just been removed.
                if entry.is_dir() and not entry.name.startswith(".") and path.resolve() not in visited:
                    visited.add(path.resolve())
                    queue.append(path)
                # A linked program may find its libraries relative to its target.
                elif entry.is_file() and not (entry.is_symlink() and os.access(path, os.X_OK)):
                    tree.files[path] = entry.stat().st_size
                else:
                    tree.links.append(path)
    return tree
