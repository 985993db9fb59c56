"""Locate a chain's files, identify their format, and remove duplicate and placeholder rows."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from lensloop.storage.chains.chain import Chain, ChainError, ChainPart, SamplerKind
from lensloop.storage.chains.formats.cosmosis import read_cosmosis
from lensloop.storage.chains.formats.getdist import has_cobaya_header, read_cobaya, read_getdist, read_paramnames
from lensloop.storage.chains.formats.montepython import LOG_FILE_NAME, read_montepython
from lensloop.storage.chains.formats.named_columns import read_named_columns
from lensloop.storage.chains.formats.nested import NESTED_SUFFIXES, find_nested_root, has_birth_contours, read_nested
from lensloop.storage.chains.tables import Table, TableParser, read_table
from lensloop.storage.chains.weights import is_weight_name

_FILE_NUMBER = r"(?:__|[._])\d+"
_METADATA_FILE = re.compile(r"\.(paramnames|ranges|properties\.ini|(updated|input)\.yaml)$")
_MONTEPYTHON_FILE = re.compile(r".*__(\d+|accepted)\.txt")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".hd5")
_SINGLE_FILE_SUFFIXES = (*NESTED_SUFFIXES, "_equal_weights.txt", *_HDF5_SUFFIXES, ".csv")
_REPEAT_ROW_COUNT = 200


def read_chain(location: str | os.PathLike[str], parse_table: TableParser) -> Chain:
    """Read a chain in any supported format.

    Args:
        location: A root such as `chains/DES`, one file, or a directory that holds one chain.
        parse_table: The text table parser.

    Raises:
        ChainError: The chain is missing, corrupt or ambiguous.
    """
    source = os.fspath(location)
    try:
        chain = _read_files(source, *_find_files(Path(source).expanduser()), parse_table)
    except OSError as error:
        raise ChainError(f"{error.filename or source} cannot be read: {error.strerror}") from None
    chain = _drop_duplicate_parts(chain)
    for part in chain.parts:
        _require_no_repeated_block(part)
        if (invalid := ~(np.isfinite(part.weights) & (part.weights >= 0))).any():
            raise ChainError(
                f"{part.source}: row {invalid.argmax() + 1} has weight {part.weights[invalid][0]:g}; weights must be "
                "finite and not negative. Correct that row, or name the column `log_weight` if it holds logarithms"
            )
    if not any(part.weights.any() for part in chain.parts):
        raise ChainError(f"{source}: all weights are zero; expected at least one positive weight")
    return chain


def _read_files(source: str, root: Path, paths: list[Path], parse_table: TableParser) -> Chain:
    if paths[0].suffix.lower() in _HDF5_SUFFIXES:
        # Importing emcee and h5py takes longer than reading most text chains.
        from lensloop.storage.chains.formats.emcee import read_emcee

        return read_emcee(source, paths[0])
    tables, warnings = [], []
    # A process that has not accepted a step yet leaves an empty file.
    for path in [path for path in paths if path.stat().st_size] or paths:
        table = read_table(path, parse_table)
        if (is_placeholder := _find_placeholder_rows(table)).any():
            warnings.append(
                f"{path}: dropped {is_placeholder.sum()} all-zero row(s), from row {is_placeholder.argmax() + 1}"
            )
            table = replace(table, rows=table.rows[~is_placeholder])
        tables.append(table)
    chain = _build_chain(source, root, tables, parse_table)
    for table in tables:
        if table.is_truncated and chain.kind is SamplerKind.NESTED:
            raise ChainError(
                f"{table.path}: the last line is truncated, and a nested chain needs its last rows; copy the file again"
            )
        if table.is_truncated:
            warnings.append(f"{table.path}: the last line is truncated, and was left out")
    return replace(chain, warnings=(*chain.warnings, *warnings))


def _find_placeholder_rows(table: Table) -> np.ndarray:
    """Return a (row,) mask of the rows that are zero in every column but a leading weight: unfilled buffer rows."""
    is_zero = ~table.rows[:, 1:].any(axis=1) & np.isin(table.rows[:, 0], (0, 1))
    # Dropping a row would misalign the walkers of an ensemble.
    return is_zero & (table.rows.shape[1] > 2 and "walkers" not in table.settings and not is_zero.all())


def _build_chain(source: str, root: Path, tables: list[Table], parse_table: TableParser) -> Chain:
    first = tables[0]
    for table in tables:
        if table.rows.shape[1] != first.rows.shape[1] or (table.header or first.header) != first.header:
            raise ChainError(f"{table.path} and {first.path} have different columns; move the file of the other run")
    if first.header and has_cobaya_header(first.header):
        return read_cobaya(source, tables, root, first.header)
    nested_root = find_nested_root(first.path) or (root if has_birth_contours(first) else None)
    if nested_root and len(tables) == 1 and not first.header:
        return read_nested(source, first, nested_root, parse_table)
    has_paramnames = Path(f"{root}.paramnames").exists()
    # MontePython writes a `ROOT_.paramnames` too, but its columns are scaled.
    is_montepython = _MONTEPYTHON_FILE.fullmatch(first.path.name) and (root.name.endswith("_") or not has_paramnames)
    if not first.header and (is_montepython or (first.path.parent / LOG_FILE_NAME).exists()):
        return read_montepython(source, tables)
    if first.header and ("--" in first.header[0] or "sampler" in first.settings):
        return read_cosmosis(source, tables, first.header)
    if has_paramnames and (not first.header or _has_getdist_columns(first.header, root)):
        return read_getdist(source, tables, root)
    if first.header:
        return read_named_columns(source, tables, first.header)
    raise ChainError(
        f"{first.path} has no names for its {first.rows.shape[1]} columns; expected a header line with that many "
        f"distinct names, or {root.name}.paramnames"
    )


def _has_getdist_columns(header: tuple[str, ...], root: Path) -> bool:
    """Return whether the `.paramnames` of `root` applies: `header` is a title, or starts with two other columns."""
    names = list(read_paramnames(Path(f"{root}.paramnames"))[0])
    if len(header) != len(names) + 2 or any(map(is_weight_name, header[1:])):
        return False
    return set(names).isdisjoint(header) or list(header[2:]) == names


def _drop_duplicate_parts(chain: Chain) -> Chain:
    """Drop each part whose rows are the first rows of another: a copy, a link, or the input of a restart."""
    kept: list[ChainPart] = []
    warnings = []
    for part in sorted(chain.parts, key=lambda part: -len(part.values)):
        if not (original := next((other for other in kept if starts_with_part(other, part)), None)):
            kept.append(part)
        elif chain.format_name != "MontePython":
            warnings.append(f"{part.source} repeats the rows of {original.source}, so they are counted once")
    parts = tuple(part for part in chain.parts if any(part is other for other in kept))
    return replace(chain, parts=parts, warnings=(*chain.warnings, *warnings))


def starts_with_part(part: ChainPart, prefix: ChainPart) -> bool:
    """Return whether one part begins with all rows of another.

    Args:
        part: The longer part.
        prefix: The shorter part.
    """
    row_counts = (1, len(prefix.values))
    return all(np.array_equal(part.values[:n], prefix.values[:n], equal_nan=True) for n in row_counts)


def _require_no_repeated_block(part: ChainPart) -> None:
    """Raise ChainError if the first rows of `part` occur again, as in a file that was concatenated twice."""
    block = part.values[: min(_REPEAT_ROW_COUNT, len(part.values) // 2)]
    if len(np.unique(block, axis=0)) <= max(10, part.walker_count):
        return
    starts = np.flatnonzero(((part.values == block[0]) | np.isnan(block[0])).all(axis=1))
    for start in starts[starts >= len(block)]:
        if np.array_equal(part.values[start : start + len(block)], block, equal_nan=True):
            raise ChainError(
                f"{part.source}: its first {len(block)} rows occur again from row {start + 1}, so they would count "
                "twice; delete the repeated rows"
            )


def _find_files(path: Path) -> tuple[Path, list[Path]]:
    """Return the chain root and the files of samples for `path`."""
    if path.name == LOG_FILE_NAME:
        path = path.parent
    if path.is_file() and not _METADATA_FILE.search(path.name):
        stem = path.with_suffix("")
        return stem if Path(f"{stem}.paramnames").exists() else _get_root(path), [path]
    root = Path(_METADATA_FILE.sub("", str(path)))
    pattern = re.compile(rf"{re.escape(root.name)}(?:{_FILE_NUMBER})?\.txt")
    files = [file for file in sorted(root.parent.glob("*.txt")) if pattern.fullmatch(file.name)]
    # `run_2.txt` with a `run_2.paramnames` is a separate chain.
    files = [file for file in files if file.stem == root.name or not file.with_suffix(".paramnames").exists()]
    if files:
        return root, [file for file in files if file.stem != root.name] or files
    if path.is_dir():
        return _find_files_in_directory(path)
    if candidates := [*filter(Path.is_file, (Path(f"{root}{suffix}") for suffix in _SINGLE_FILE_SUFFIXES))]:
        return root, candidates[:1]
    raise ChainError(f"{path}: there is no such store, chain file or chain root (no {root.name}_1.txt or .1.txt)")


def _find_files_in_directory(directory: Path) -> tuple[Path, list[Path]]:
    files = sorted(directory.glob("*.txt"))
    if montepython_files := [file for file in files if _MONTEPYTHON_FILE.fullmatch(file.name)]:
        return directory, montepython_files
    roots = sorted({_get_root(file) for file in files})
    # Nested samplers write several files beside one `.paramnames`.
    named = [file.with_suffix("") for file in directory.glob("*.paramnames")]
    if len(named) == 1 and all(root.name.startswith(named[0].name) for root in roots) and not named[0].is_dir():
        return _find_files(named[0])
    if len(roots) != 1:
        content = f"the chains {', '.join(root.name for root in roots)}; name one" if roots else "no store and no chain"
        raise ChainError(f"the directory {directory} holds {content}")
    return roots[0], files


def _get_root(file: Path) -> Path:
    return file.with_name(re.sub(rf"(?<=.)({_FILE_NUMBER}|_equal_weights)$", "", file.stem))
