"""Tables in FITS, Parquet, HDF5 or text files, read by column in chunks of rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import detect_format, format_names, open_binary, open_fits, wrap_read_errors
from lensloop.simulators.io.headers import parse_angle_unit, replace_nulls
from lensloop.simulators.io.text import TextTableReader
from lensloop.simulators.io.text_layout import SEXTRACTOR_LINE, HeaderPredicate, split_header

CHUNK_ROWS = 2**15
"""A few columns of this length fit in the CPU cache."""
CHUNK_BYTES = 2**24
_MAX_GROUP_DEPTH = 8
"""Bounds the traversal of an HDF5 file whose links form a cycle."""
_NULL_ATTRIBUTES = ("_fillvalue", "fill_value", "missing_value", "null", "null_value", "bad_data")

type ColumnChunks = Iterator[list[np.ndarray]]


@dataclass(frozen=True)
class Table:
    """A table whose rows are read on demand."""

    path: Path
    names: Sequence[str]
    read_columns: Callable[[Sequence[str]], ColumnChunks]
    """Yields the named columns in their stored types, with NaN for declared null values."""
    row_count: int | None = None
    """None for text, where it is unknown until the rows are read."""
    units: Mapping[str, str] = field(default_factory=dict)
    header: Mapping[str, Any] = field(default_factory=dict)

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        """Yield the columns `names` as float64 arrays of shape (row,), with NaN for null values."""
        names = list(dict.fromkeys(names))
        with wrap_read_errors(self.path, "a table"):
            for columns in self.read_columns(names):
                for name, values in zip(names, columns, strict=True):
                    if values.ndim != 1 or values.dtype.kind not in "biuf":
                        raise SimulatorError(
                            f"{self.path}: column {name} holds {values[:1]!s:.40}; expected one number per row: "
                            "correct it, or name another column"
                        )
                yield {name: values.astype(float) for name, values in zip(names, columns, strict=True)}


def list_tables(path: Path, is_header: HeaderPredicate | None = None) -> dict[str, Table]:
    """Return the tables of a file, by FITS extension or HDF5 path. Text and Parquet have one, with the key "".

    Args:
        path: The file.
        is_header: Accepts the names of a text file's header line. Without such a line the table has no names.
    """
    file_format = detect_format(path)
    if file_format == "NumPy":
        raise SimulatorError(f"{path} is a NumPy array; expected a table: save it as FITS, Parquet, HDF5 or text")
    with wrap_read_errors(path, file_format):
        if file_format == "text":
            return {"": _open_text_table(path, is_header)}
        if file_format == "Parquet":
            return {"": _open_parquet_table(path)}
        return _list_fits_tables(path) if file_format == "FITS" else _list_hdf5_tables(path)


def join_tables(table: Table, other: Table, source_names: Mapping[str, str]) -> Table:
    """Return `table` with columns of `other`, which has the same rows in the same order.

    `source_names` maps each added name to its name in `other`. An added column replaces one of the same name.
    """

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        own_names = [name for name in names if name not in source_names]
        added_names = [name for name in names if name in source_names]
        if not added_names:
            yield from table.read_columns(own_names)
            return
        added_chunks = other.read_columns([source_names[name] for name in added_names])
        if not own_names:
            yield from added_chunks
            return
        pending = [np.empty(0)]
        for columns in table.read_columns(own_names):
            row_count = len(columns[0])
            while len(pending[0]) < row_count:
                if (chunk := next(added_chunks, None)) is None:
                    raise make_length_error(added_names[0])
                pending = list(map(np.concatenate, zip(pending, chunk, strict=True))) if len(pending[0]) else chunk
            by_name = dict(zip(own_names + added_names, columns + pending, strict=False))
            yield [by_name[name][:row_count] for name in names]
            pending = [values[row_count:] for values in pending]
        if len(pending[0]) or next(added_chunks, None) is not None:
            raise make_length_error(added_names[0])

    def make_length_error(name: str) -> SimulatorError:
        return SimulatorError(
            f"column {name} of {other.path} and the table of {table.path} differ in length; "
            "expected the same rows in the same order"
        )

    return replace(table, names=list(dict.fromkeys([*table.names, *source_names])), read_columns=read_columns)


def _list_fits_tables(path: Path) -> dict[str, Table]:
    with open_fits(path) as hdus:
        names = [hdu.name for hdu in hdus]
        return {
            hdu.name if hdu.name and names.count(hdu.name) == 1 else str(index): _open_fits_table(path, hdu, hdus[0])
            for index, hdu in enumerate(hdus)
            if not hdu.is_image and hdu.header.get("XTENSION") in ("BINTABLE", "TABLE")
        }


def _open_fits_table(path: Path, hdu: Any, primary_hdu: Any) -> Table:
    """Astropy supplies the record layout. Its own reader maps or copies the whole table, so rows are read here."""
    data_offset, row_count, row_bytes = hdu.fileinfo()["datLoc"], hdu.header["NAXIS2"], hdu.header["NAXIS1"]
    columns = {column.name: column for column in hdu.columns}
    # Astropy drops the TNULL of a floating-point column, which the standard forbids but writers use.
    null_values = {name: hdu.header.get(f"TNULL{number}") for number, name in enumerate(columns, 1)}
    is_ascii = hdu.header["XTENSION"] == "TABLE"
    if is_ascii:
        formats, offsets = [f"S{span}" for span in hdu.columns.spans], [start - 1 for start in hdu.columns.starts]
        dtype = np.dtype({"names": list(columns), "formats": formats, "offsets": offsets, "itemsize": row_bytes})
    else:
        dtype = hdu.columns.dtype.newbyteorder(">")
    type_codes = {name: str(column.format) for name, column in columns.items()}

    def decode_column(values: np.ndarray, name: str) -> np.ndarray:
        if is_ascii and not type_codes[name].startswith("A"):
            cells = np.strings.strip(values)
            is_null = (cells == b"") | (cells == str(null_values[name]).strip().encode())
            values = np.where(is_null, b"nan", np.strings.replace(cells, b"D", b"E")).astype(float)
        elif type_codes[name] in ("L", "1L"):
            return values == ord("T")
        values, column = replace_nulls(values, [null_values[name]]), columns[name]
        if column.bscale or column.bzero:
            return values * np.float64(column.bscale or 1) + float(column.bzero or 0)
        return values

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        chunk_rows = max(min(CHUNK_ROWS, CHUNK_BYTES // dtype.itemsize), 1)
        with open_binary(path) as file:
            file.seek(data_offset)
            for start in range(0, row_count, chunk_rows):
                byte_count = min(chunk_rows, row_count - start) * dtype.itemsize
                if len(content := file.read(byte_count)) < byte_count:
                    raise SimulatorError(f"{path} is truncated: it ends before row {row_count:,}; copy it again")
                records = np.frombuffer(content, dtype)
                yield [decode_column(records[name], name) for name in names]

    units = {name: column.unit or "" for name, column in columns.items()}
    return Table(path, list(columns), read_columns, row_count, units, {**primary_hdu.header, **hdu.header})


def _open_parquet_table(path: Path) -> Table:
    import pyarrow
    from pyarrow import parquet

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        # Without a buffer a whole row group is read at once, and that may be the whole file.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(CHUNK_ROWS, columns=names, use_threads=False):
                # NumPy has no boolean null.
                columns = (c.cast("int8") if pyarrow.types.is_boolean(c.type) else c for c in map(batch.column, names))
                yield [column.to_numpy(zero_copy_only=False) for column in columns]

    schema = parquet.read_schema(path)
    header = _decode_attributes(schema.metadata or {})
    units = {column.name: _get_unit(_decode_attributes(column.metadata or {})) for column in schema}
    table = Table(path, schema.names, read_columns, parquet.read_metadata(path).num_rows, units, header)
    return _apply_astropy_metadata(table, header.get("table_meta_yaml", "").splitlines())


def _list_hdf5_tables(path: Path) -> dict[str, Table]:
    """A table is a dataset of records, or a group with one dataset per column. External links are followed."""
    import h5py

    tables = {}

    def visit_node(key: str, node: Any, header: dict[str, Any]) -> None:
        header = header | _decode_attributes(node.attrs)
        if isinstance(node, h5py.Dataset):
            table = _open_hdf5_table(path, key, dict.fromkeys(node.dtype.names, node), header)
            metadata = node.file.get(f"{node.name}.__table_column_meta__")
            tables[key] = _apply_astropy_metadata(table, [line.decode() for line in metadata or ()])
            return
        datasets = {}
        for name, child in node.items():
            if isinstance(child, h5py.Dataset) and not child.dtype.names:
                if child.ndim and not name.endswith(".__table_column_meta__"):
                    datasets[name] = child
            elif isinstance(child, h5py.Group | h5py.Dataset) and key.count("/") < _MAX_GROUP_DEPTH:
                visit_node(f"{key}/{name}".lstrip("/"), child, header)
        if datasets:
            tables[key] = _open_hdf5_table(path, key, datasets, header)

    with h5py.File(path) as file:
        visit_node("/", file, {})
    return tables


def _open_hdf5_table(path: Path, key: str, datasets: Mapping[str, Any], header: Mapping[str, Any]) -> Table:
    """`datasets` holds each column's dataset, which is the same for all columns of a record table."""
    import h5py

    attributes = {name: _decode_attributes(dataset.attrs) for name, dataset in datasets.items()}
    null_values = {name: [values.get(key) for key in _NULL_ATTRIBUTES] for name, values in attributes.items()}

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        with h5py.File(path, rdcc_nbytes=2 * CHUNK_BYTES) as file:
            node = file[key]
            is_group = isinstance(node, h5py.Group)
            sources = [node[name] for name in names] if is_group else [node.fields(list(names))]
            if len(lengths := {len(source) for source in sources}) > 1:
                raise SimulatorError(f"{path}: {format_names(names)} differ in length; name columns of one table")
            for start in range(0, lengths.pop(), CHUNK_ROWS):
                chunks = [source[start : start + CHUNK_ROWS] for source in sources]
                columns = chunks if is_group else [chunks[0][name] for name in names]
                yield [replace_nulls(values, null_values[name]) for name, values in zip(names, columns, strict=True)]

    units = {name: _get_unit(values) for name, values in attributes.items()}
    return Table(
        path,
        list(datasets),
        read_columns,
        max(dataset.size and len(dataset) for dataset in datasets.values()),
        units,
        header,
    )


def _open_text_table(path: Path, is_header: HeaderPredicate | None) -> Table:
    reader = TextTableReader(path, allow_text=True, allow_empty=True, is_header=is_header)
    all_names = reader.names or ()

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        if repeated := [name for name in names if all_names.count(name) > 1]:
            raise SimulatorError(f"{path} has several columns called {repeated[0]}; rename or remove one")
        indices = [all_names.index(name) for name in names]
        for chunk in reader.iter_chunks(indices):
            yield [
                _parse_booleans(chunk.text_columns[index]) if index in chunk.text_columns else values
                for index, values in zip(indices, chunk.values.T, strict=True)
            ]

    units = {name: match[1] for name in all_names if (match := re.search(r"[(\[](.+)[)\]]$", name))}
    header: dict[str, str] = {}
    for line in reader.header_lines:
        if (column := SEXTRACTOR_LINE.match(line)) and (unit := re.search(r"\[([^][]+)\]$", line)):
            units[column[2]] = unit[1]
        elif keyword := re.match(r"[#\\\s]*(\w+)\s*[=:]\s*['\"]?([\w.]+)", line):
            header[keyword[1]] = keyword[2]
        for cells in split_header(line, reader.layout.delimiter):
            # A row of units gives one for both coordinates.
            if len(cells) <= len(all_names) and sum(len(c) > 1 and bool(parse_angle_unit(c)) for c in cells) == 2:
                units |= {n: c for n, c in zip(all_names, cells, strict=False) if parse_angle_unit(c) or c == "%"}
    table = Table(path, all_names, read_columns, None, units, header)
    if not any(line.startswith("# %ECSV") for line in reader.header_lines[:1]):
        return table
    # The reader strips its header lines, and YAML needs their indentation.
    with open_binary(path) as file:
        lines = [line.decode() for line, _ in zip(file, reader.header_lines, strict=False)]
    return _apply_astropy_metadata(table, [line[2:].rstrip() for line in lines[1:] if line.startswith("#")])


def _parse_booleans(cells: np.ndarray) -> np.ndarray:
    """Return a text column of True and False as booleans, and any other unchanged."""
    lower_case = np.strings.lower(cells.astype(str))
    return lower_case == "true" if np.isin(lower_case, ("true", "false")).all() else cells


def _decode_attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    def decode_bytes(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {decode_bytes(key).lower(): decode_bytes(value) for key, value in attributes.items()}


def _get_unit(attributes: Mapping[str, Any]) -> str:
    return str(attributes.get("unit") or attributes.get("units") or "")


def _apply_astropy_metadata(table: Table, yaml_lines: list[str]) -> Table:
    """Apply the units and keywords of Astropy's YAML header, and the `NAME.mask` columns of its masked values."""
    if yaml_lines:
        from astropy.table.meta import YamlParseError, get_header_from_yaml

        try:
            metadata = get_header_from_yaml(yaml_lines)
        except YamlParseError:
            raise SimulatorError(f"{table.path} has an invalid YAML header; save it again") from None
        units = {column["name"]: str(column["unit"]) for column in metadata["datatype"] if "unit" in column}
        table = replace(table, units={**table.units, **units}, header={**table.header, **metadata.get("meta", {})})
    mask_names = {name: f"{name}.mask" for name in table.names if f"{name}.mask" in table.names}

    def read_columns(names: Sequence[str]) -> ColumnChunks:
        masked_names = [name for name in names if name in mask_names]
        for columns in table.read_columns([*names, *(mask_names[name] for name in masked_names)]):
            for name, mask in zip(masked_names, columns[len(names) :], strict=True):
                if (values := columns[names.index(name)]).dtype.kind in "biuf":
                    columns[names.index(name)] = np.where(mask, np.nan, values)
            yield columns[: len(names)]

    names = [name for name in table.names if name not in mask_names.values()]
    return replace(table, names=names, read_columns=read_columns)
