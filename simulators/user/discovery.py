"""Select the files to bundle from a simulator's source text, before it has run.

This is only a prediction. `tracing` records what the simulator really reads.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lensloop.simulators.errors import SimulatorError

ARRAY_SUFFIXES = (".npy", ".npz", ".fits", ".fit", ".fits.gz", ".h5", ".hdf5", ".nc", ".parquet")
_CODE_SUFFIXES = (".py", ".sh", ".so")
_CREDENTIAL_NAME = re.compile(r"secret|token|credential|passw|api.?key|^id_|\.(env|pem|key)$", re.IGNORECASE)
_NUMBER = rb"(?:[-+]?(?:\d++\.?+\d*+|\.\d++)(?:[ed][-+]?\d++)?|nan|-?inf)"
_NUMERIC_ROW = re.compile(rb"(?:%s(?:[\s,;]++|$))*+" % _NUMBER, re.IGNORECASE)
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class SourceFileSet:
    """File names, relative to the config's directory or absolute."""

    required: frozenset[str] = frozenset()
    """Code, and files that the config names. They are always part of the simulator's identity."""
    optional: frozenset[str] = frozenset()
    """Data and programs that a script names. They become part of the identity once they are read."""
    bundled: frozenset[str] = frozenset()
    """Those that may be copied into a store."""

    def __or__(self, other: SourceFileSet) -> SourceFileSet:
        return SourceFileSet(
            self.required | other.required, self.optional | other.optional, self.bundled | other.bundled
        )

    @property
    def names(self) -> frozenset[str]:
        return self.required | self.optional


def is_file(path: str | Path) -> bool:
    """Return whether `path` is a regular file; False also for text that is no valid path."""
    return os.path.isfile(path)  # noqa: PTH113


def is_program(path: str | Path) -> bool:
    """Return whether `path` is an ELF binary or a script with a `#!` line."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        return False


def is_private_name(name: str | Path) -> bool:
    """Return whether a component of the relative path `name` is hidden or is named like a credential."""
    return any(part != ".." and (part.startswith(".") or _CREDENTIAL_NAME.search(part)) for part in Path(name).parts)


def find_declared_files(directory: Path, patterns: Iterable[str]) -> SourceFileSet:
    """Expand `[simulator] files`. A private file is bundled only if a pattern is itself a private name.

    Args:
        directory: The config's directory.
        patterns: File names, directory names and glob patterns.
    """
    file_set = SourceFileSet()
    for pattern in patterns:
        anchor = Path(pattern).anchor
        glob = str(Path(pattern).relative_to(anchor)) + "*" * (pattern == ".")
        matches = list(Path(anchor or directory).glob(glob))
        paths = [path for match in matches for path in (match.rglob("*") if match.is_dir() else [match])]
        files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
        if not files:
            raise SimulatorError(f"simulator.files: nothing matches {pattern!r} in {directory}; correct or remove it")
        names = frozenset(str(path) if anchor else os.path.relpath(path, directory) for path in files)
        bundled = (name for name in names if not anchor and (is_private_name(pattern) or not is_private_name(name)))
        file_set |= SourceFileSet(required=names, bundled=frozenset(bundled))
    return file_set


def find_script_files(directory: Path, name: str, import_root: Path | None = None) -> SourceFileSet:
    """Find a file, the modules that it imports, and the numeric data and programs that their strings name.

    Args:
        directory: The config's directory.
        name: The file, relative to `directory`. Nothing is bundled if it is absolute.
        import_root: The directory in which imports are resolved; by default, that of the file.
    """
    import_root = import_root or (directory / name).parent
    queue, code_paths, data_paths = [directory / name], set[Path](), set[Path]()
    while queue:
        if (path := queue.pop()) in code_paths:
            continue
        code_paths.add(path)
        for node in ast.walk(_parse_module(path)) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                queue += _resolve_import(node, path, import_root)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                data_paths.update(_find_shareable_files(node.value, (path.parent, directory)))
    if Path(name).is_absolute():
        return SourceFileSet(required=frozenset(map(str, code_paths)))
    required, optional = (frozenset(os.path.relpath(p, directory) for p in paths) for paths in (code_paths, data_paths))
    bundled = (
        code_name
        for code_name in required
        if not is_private_name(code_name)
        and (not code_name.startswith("..") or code_name.endswith(_CODE_SUFFIXES) or is_program(directory / code_name))
    )
    return SourceFileSet(required, optional, optional.union(bundled))


def find_module_files(root: Path, module_name: str) -> Iterator[Path]:
    """Yield the files under the directory `root` that importing the dotted `module_name` would execute."""
    for part in module_name.split("."):
        yield from filter(is_file, [root / f"{part}.py", root / part / "__init__.py", *root.glob(f"{part}.*so")])
        root /= part


def _find_shareable_files(text: str, directories: Iterable[Path]) -> Iterator[Path]:
    """Yield the files that `text` names inside `directories`, if their type rules out a credential."""
    for path in (directory / text for directory in directories):
        if not is_file(path) or Path(text).is_absolute() or ".." in Path(text).parts or is_private_name(text):
            continue
        if text.lower().endswith(ARRAY_SUFFIXES) or is_program(path) or _is_numeric_table(path):
            yield path


def _is_numeric_table(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            lines = file.read(_SAMPLE_BYTES).rstrip(b"+-.eEdD").splitlines()  # The sample may end inside a number.
    except OSError:
        return False
    rows = [row for line in lines if (row := line.partition(b"#")[0].strip())]
    has_header = len(rows) > 3
    return bool(rows) and all(map(_NUMERIC_ROW.fullmatch, rows[has_header:]))


def _parse_module(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SimulatorError(f"{path} cannot be read: {error.strerror}") from None
    except SyntaxError:
        return ast.Module()  # It may target another Python version. If it is imported, the import reports the error.


def _resolve_import(node: ast.Import | ast.ImportFrom, path: Path, root: Path) -> Iterator[Path]:
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
    if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(path.parents):
        root = path.parents[node.level - 1]
    for alias in node.names:
        yield from find_module_files(root, prefix + alias.name.replace("*", "__init__"))
