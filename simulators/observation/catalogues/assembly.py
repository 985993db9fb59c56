"""Assemble one table from the parts of a release: sheared groups, an index of selected rows, and a file of bins.

DES Y3 keeps its shapes in the HDF5 groups `unsheared` and `sheared_1p` to `sheared_2m`, the indices of its selected
rows in `index/select[_SHEAR][_binN]` of a second file, and its redshift bins in a third.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io import tables as table_files
from lensloop.simulators.io.containers import detect_format, format_names, resolve_name, split_selectors
from lensloop.simulators.io.headers import require_equatorial_frame
from lensloop.simulators.io.tables import ColumnChunks, Table, join_tables, list_tables
from lensloop.simulators.observation.catalogues.columns import (
    REQUIRED_ROLES,
    SELECTION_COLUMN,
    SHEARS,
    find_column,
    find_sheared_columns,
    has_roles,
)
from lensloop.simulators.observation.settings import CatalogueSettings

_INDEX_GROUPS = ("index", "index/metacal")
_INDEX_BIN_COLUMN = "tomo_bin"
_INDEX_NAME = re.compile(r"select(?P<shear>_[12][pm])?(_bin(?P<bin>\d+))?(?P<last_shear>_[12][pm])?")
_ID_COLUMNS = ("coadd_object_id", "coadd_objects_id", "object_id", "id")
_UNSHEARED_GROUP = re.compile(r"(.*/)?(unsheared|noshear|ns|00)")
_LINKED_BIN_GROUP = "catalog/sompz/unsheared"


def open_catalogue(location: Path, settings: CatalogueSettings, directory: str | Path) -> Table:
    """Return the galaxies of one catalogue file, with the columns of its other parts joined to them.

    Args:
        location: `FILE`, or `FILE[TABLE]` if several tables have positions and ellipticities.
        settings: The `[observation]` table.
        directory: The base of the relative paths in `settings`.
    """
    path, selectors = split_selectors(location)
    tables = list_tables(path, partial(has_roles, settings=settings.columns, roles=("ra", "dec")))
    if "" in tables and not tables[""].names:
        raise SimulatorError(
            f"{path} has no header with RA and DEC; start it with the column names, such as RA DEC E1 E2 WEIGHT, "
            "or give theirs in observation.columns"
        )
    key = _select_table(path, tables, selectors, lambda names: has_roles(names, settings.columns, REQUIRED_ROLES))
    require_equatorial_frame(path, tables[key].header)
    table, sheared_keys = tables[key], _find_sheared_groups(tables, key)
    if any(tables[other].row_count != table.row_count for other in sheared_keys.values()):
        if set(settings.response) == {1}:
            raise SimulatorError(
                f"{path}: the groups {format_names(list(sheared_keys.values()))} have other rows than {key}, as in "
                "metadetection; compute each bin's response from them, and give it in observation.response"
            )
        sheared_keys = {}
    table = _drop_ignored_columns(_join_sheared_groups(table, tables, sheared_keys), settings.ignore_columns)

    index_table = _find_index(path, tables, settings, directory)
    if sheared_keys and not index_table and settings.selection_file is None:
        raise SimulatorError(
            f"{path} is a metacalibration release with no index/select, so rows that fail its selection would be used; "
            'name the index file, as observation.selection_file = "DESY3_indexcat.h5", or set that key to false'
        )
    bin_location = Path(directory, settings.bin_file) if settings.bin_file else None
    has_bins = settings.z_edges or settings.columns.bin is False or has_roles(table.names, settings.columns, ["bin"])
    if index_table:
        selection = _open_selection(index_table, table)
        # Only the index's own bins are optional: `columns.bin`, `z_edges` or `bin_file` replaces them.
        uses_bins = not (has_bins or bin_location or settings.columns.bin)
        names = [name for name in selection.names if uses_bins or name.startswith(SELECTION_COLUMN)]
        table, has_bins = join_tables(table, selection, {n: n for n in names}), has_bins or _INDEX_BIN_COLUMN in names
    if not (has_bins or bin_location) and _LINKED_BIN_GROUP in tables:
        bin_location = Path(f"{path}[{_LINKED_BIN_GROUP}]")
    return _join_bin_file(table, bin_location, settings) if bin_location else table


def _select_table(
    path: Path, tables: Mapping[str, Table], selectors: Sequence[str], is_suitable: Callable[[Sequence[str]], bool]
) -> str:
    """Return the key of the table that `selectors` names, or else of the only suitable one."""
    if selectors and "" not in tables:
        return resolve_name(path, "table", selectors[0].strip("/") or "/", list(tables))
    sheared_keys = {other for key in tables for other in _find_sheared_groups(tables, key).values()}
    keys = [key for key in tables if key not in sheared_keys and key.partition("/")[0] != "index"]
    if not keys:
        raise SimulatorError(
            f"{path} holds no table of galaxies; if it is an index that links to other files, put them beside it, "
            "or name it in observation.selection_file"
        )
    keys = [key for key in keys if is_suitable(tables[key].names)] or keys
    if len(keys) > 1:
        raise SimulatorError(f'{path} holds the tables {format_names(keys)}; name one, as "{path.name}[{keys[0]}]"')
    return keys[0]


def _find_sheared_groups(tables: Mapping[str, Table], key: str) -> dict[str, str]:
    """Return the keys of the sheared siblings of the group `key`, by shear."""
    if not (match := _UNSHEARED_GROUP.fullmatch(key)):
        return {}
    candidates = ((shear, f"{match[1] or ''}{prefix}{shear}") for shear in SHEARS for prefix in ("", "sheared_"))
    return {shear: other for shear, other in candidates if other in tables}


def _join_sheared_groups(table: Table, tables: Mapping[str, Table], sheared_keys: Mapping[str, str]) -> Table:
    for shear, key in sheared_keys.items():
        table = join_tables(table, tables[key], {f"{name}_{shear}": name for name in tables[key].names})
    return table


def _drop_ignored_columns(table: Table, patterns: Sequence[str]) -> Table:
    ignored = {
        name
        for name in table.names
        for pattern in patterns
        if name == pattern or fnmatch.fnmatchcase(name.lower(), pattern.lower())
    }
    return replace(table, names=[name for name in table.names if name not in ignored])


def _find_index(
    path: Path, tables: Mapping[str, Table], settings: CatalogueSettings, directory: str | Path
) -> Table | None:
    """Return the group whose `select*` datasets hold row indices: in `selection_file`, or else in the catalogue."""
    if settings.selection_file is False:
        return None
    keys: Sequence[str] = _INDEX_GROUPS
    if settings.selection_file:
        path, selectors = split_selectors(Path(directory, settings.selection_file))
        tables = list_tables(path) if detect_format(path) == "HDF5" else {}
        keys = [selector.strip("/") for selector in selectors] or keys
    for key in keys:
        if key in tables and any(map(_INDEX_NAME.fullmatch, tables[key].names)):
            return tables[key]
    if settings.selection_file:
        raise SimulatorError(
            f"selection_file {path} has no {keys[0]}/select; expected HDF5 with the selected rows' indices"
        )
    return None


def _open_selection(index_table: Table, galaxies: Table) -> Table:
    """Convert row indices to the columns `SELECTION_COLUMN` and `_INDEX_BIN_COLUMN`, with sheared counterparts."""
    if (row_count := galaxies.row_count) is None:
        raise SimulatorError(f"{galaxies.path} is text; selection_file needs a catalogue in HDF5, FITS or Parquet")
    # For each virtual column, the value that the rows of each index dataset take.
    datasets: dict[str, dict[str, int]] = {}
    matches = [match for name in index_table.names if (match := _INDEX_NAME.fullmatch(name))]
    for match in matches:
        suffix = match["shear"] or match["last_shear"] or ""
        if match["bin"]:
            datasets.setdefault(_INDEX_BIN_COLUMN + suffix, {})[match[0]] = int(match["bin"])
        if not match["bin"] or f"select{suffix}" not in index_table.names:
            datasets.setdefault(SELECTION_COLUMN + suffix, {})[match[0]] = 1

    @cache
    def load_bitmap(name: str) -> np.ndarray:
        """One bit per row takes 50 MB for DES Y3's 400 million, and the indices need not be sorted."""
        bitmap, start = np.zeros(row_count // 8 + 1, np.uint8), 0
        for (values,) in index_table.read_columns([name]):
            indices = start + np.flatnonzero(values) if values.dtype.kind == "b" else values.astype(np.int64)
            start += len(values)
            if (invalid := indices[(indices < 0) | (indices >= row_count)]).size:
                raise SimulatorError(
                    f"{index_table.path}: {name} has the row index {invalid[0]}, but {galaxies.path} has "
                    f"{row_count:,} rows; use the index of the same release"
                )
            np.bitwise_or.at(bitmap, indices >> 3, (1 << (indices & 7)).astype(np.uint8))
        return bitmap

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        for start in range(0, row_count, table_files.CHUNK_ROWS):
            rows = np.arange(start, min(start + table_files.CHUNK_ROWS, row_count))
            columns = [np.full(len(rows), -1, np.int8) for _ in names]
            for name, column in zip(names, columns, strict=True):
                for dataset, value in datasets[name].items():
                    column[load_bitmap(dataset)[rows >> 3] >> (rows & 7) & 1 == 1] = value
            yield columns

    return Table(index_table.path, list(datasets), read_columns, row_count)


def _join_bin_file(table: Table, location: Path, settings: CatalogueSettings) -> Table:
    """Return `table` with the column `bin` or `z` of the table at `location`, and its sheared counterparts."""
    path, selectors = split_selectors(location)
    role = "z" if settings.z_edges else "bin"
    is_suitable = partial(has_roles, settings=settings.columns, roles=[role])
    tables = list_tables(path, is_suitable)
    key = _select_table(path, tables, selectors, is_suitable)
    bin_table = _join_sheared_groups(tables[key], tables, _find_sheared_groups(tables, key))
    if not (name := find_column(bin_table, settings.columns, role)):
        raise SimulatorError(
            f"bin_file {path} has no column for {role}; "
            f"name one of {format_names(bin_table.names)} with observation.columns.{role}"
        )
    if id_name := next((name for name in table.names if name.lower() in _ID_COLUMNS and name in bin_table.names), None):
        joined = join_tables(table, bin_table, {"": id_name})
        if not all(np.array_equal(own, other) for own, other in joined.read_columns([id_name, ""])):
            raise SimulatorError(
                f"{id_name} differs between bin_file {path} and {table.path}; expected the same rows in the same order"
            )
    # The file's column takes precedence over any that the catalogue has for the same role.
    own_names = [other for other in table.names if not has_roles([other], settings.columns, [role])]
    names = [name, *find_sheared_columns(bin_table.names, name).values()]
    return join_tables(replace(table, names=own_names), bin_table, dict(zip(names, names, strict=True)))
