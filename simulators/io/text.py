"""The parser of all text tables: vectors, suites, catalogues, redshift distributions and chains.

Blocks of regular rows are converted by `numpy.loadtxt`. A block that it rejects is parsed line by line, which
accepts the other notations, or gives the line of the error.
"""

import bz2
import csv
import gzip
import lzma
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import read_array, require_file
from lensloop.simulators.io.text_layout import (
    NULL_CELLS,
    SEXTRACTOR_LINE,
    HeaderPredicate,
    NumberedLine,
    infer_layout,
    make_cell_error,
    parse_number,
    split_cells,
    split_header,
    strip_comment,
)

BLOCK_BYTES = 2**20
MAX_LINE_LENGTH = 2**26
MAX_TABLE_VALUES = 2**29
"""The limit of `read_text_table`: 4 GiB of float64. Chunked reading has none."""
_HEAD_ROW_COUNT = 200
_HEAD_LENGTH = 2**22
_REFERENCE_ROW_COUNT = 50
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
_GROUPED_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")
_NUMBER_PARTS = re.compile(r"[-+−]?\d*[.,]?(\d*)([eEdD][-+]?\d+)?")


@dataclass(frozen=True)
class TextChunk:
    """Consecutive rows of a text table."""

    values: np.ndarray
    """(row, column) float64, with NaN in text columns."""
    line_numbers: np.ndarray
    """(row,), 1-based."""
    text_columns: dict[int, np.ndarray]
    """The (row,) strings of each text column, by its index in the table."""


@dataclass(frozen=True)
class TextTable(TextChunk):
    """All rows of a text table, with the attributes of `TextTableReader`."""

    path: Path
    names: tuple[str, ...] | None
    header_lines: list[str]
    footer_lines: list[str]
    truncated: bool


class TextTableReader:
    """Reads a text table in chunks, in bounded memory. The constructor reads only the first lines.

    Args:
        path: UTF-8 text, or UTF-16 with a byte order mark. It may end in .gz, .bz2, .xz or .zst.
        allow_text: Keep columns of text. By default they are an error.
        allow_empty: Read empty cells and markers such as NA as NaN. By default they are an error.
        drop_truncated: Drop a last row that is incomplete or ends inside a number. By default it is an error.
        is_header: Accepts the names of the header line. By default it is the nearest line above the rows that has
            a distinct name for each column.

    Attributes:
        names: The name of each column, or None without a header.
        column_count: The number of columns.
        text_indices: The indices of the text columns.
        header_lines: The non-blank lines above the first row.
        footer_lines: The comment lines below the first row; set by `iter_chunks`.
        truncated: Whether the last row was dropped; set by `iter_chunks`.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        allow_text: bool = False,
        allow_empty: bool = False,
        drop_truncated: bool = False,
        is_header: HeaderPredicate | None = None,
    ) -> None:
        self.path = Path(path)
        self.allow_empty, self.drop_truncated = allow_empty, drop_truncated
        require_file(self.path)
        with _prefix_errors(self.path):
            head = _read_head(self.path)
            self.layout = layout = infer_layout(head, allow_text, is_header)
        kept = layout.kept_indices
        self.names = None if layout.names is None else tuple(layout.names[index] for index in kept)
        self.column_count = len(kept)
        self.text_indices = tuple(index for index, source in enumerate(kept) if source in layout.text_indices)
        self.header_lines = [line.strip() for number, line in head if number < layout.first_row_line]
        self.footer_lines: list[str] = []
        self.truncated = False

    def iter_chunks(self, indices: Sequence[int] | None = None) -> Iterator[TextChunk]:
        """Yield the rows, about `BLOCK_BYTES` of text at a time, with the columns `indices` (default: all)."""
        parser = _RowParser(self, range(self.column_count) if indices is None else indices)
        with _prefix_errors(self.path):
            yield from parser.iter_chunks()
        self.footer_lines, self.truncated = parser.footer_lines, parser.truncated


def read_text_table(
    path: str | Path,
    *,
    allow_text: bool = False,
    allow_empty: bool = False,
    drop_truncated: bool = False,
    is_header: HeaderPredicate | None = None,
) -> TextTable:
    """Read a whole table. `path`, `allow_text`, `allow_empty`, `drop_truncated`, `is_header`: see `TextTableReader`."""
    reader = TextTableReader(
        path, allow_text=allow_text, allow_empty=allow_empty, drop_truncated=drop_truncated, is_header=is_header
    )
    values = np.empty((0, reader.column_count))
    line_numbers, text_columns = [], []
    for chunk in reader.iter_chunks():
        if values.size + chunk.values.size > MAX_TABLE_VALUES:
            raise SimulatorError(f"{path} has more than the limit of {MAX_TABLE_VALUES:,} values; split or thin it")
        row_count = len(values)
        # Reallocation in place, since concatenation would hold the table twice.
        values.resize((row_count + len(chunk.values), reader.column_count), refcheck=False)
        values[row_count:] = chunk.values
        line_numbers.append(chunk.line_numbers)
        text_columns.append(chunk.text_columns)
    if not len(values):
        raise SimulatorError(f"{path}: its only row is truncated; copy the file again")
    return TextTable(
        values,
        np.concatenate(line_numbers),
        {index: np.concatenate([columns[index] for columns in text_columns]) for index in reader.text_indices},
        reader.path,
        reader.names,
        reader.header_lines,
        reader.footer_lines,
        reader.truncated,
    )


def read_table(path: str | Path) -> tuple[tuple[str, ...] | None, np.ndarray]:
    """Return the column names (None without a header) and the (row, column) float64 values of text or .npy `path`.

    `nan` and `inf` are returned as numbers, for the caller to validate.
    """
    path = Path(path)
    if path.suffix.lower() != ".npy":
        table = read_text_table(path)
        return table.names, table.values
    array = read_array(path)
    if array.ndim > 2 or not array.size:
        raise SimulatorError(f"{path} has shape {array.shape}; expected a non-empty 1-D or 2-D array")
    return None, array if array.ndim == 2 else array.reshape(-1, 1)


def read_vector(path: str | Path) -> np.ndarray:
    """Return the one row or one column of finite numbers in text or .npy `path`, as a 1-D float64 array."""
    table = _read_labelled_column(path)
    if table is None:
        table = read_table(path)[1]
    if min(table.shape) > 1:
        raise SimulatorError(
            f"{path} has {table.shape[0]} rows of {table.shape[1]} columns; "
            "a vector is one row or one column of numbers with decimal points"
        )
    vector = table.ravel()
    if (invalid := np.flatnonzero(~np.isfinite(vector))).size:
        raise SimulatorError(f"{path}: value {invalid[0] + 1} is {vector[invalid[0]]}; expected a finite number")
    return vector


def _read_labelled_column(path: str | Path) -> np.ndarray | None:
    """Return the (row, 1) numbers of a table whose other columns all hold labels, or None for any other file."""
    if Path(path).suffix.lower() == ".npy":
        return None
    reader = TextTableReader(path, allow_text=True)
    if not reader.text_indices or reader.column_count != len(reader.text_indices) + 1:
        return None
    table = read_text_table(path, allow_text=True)
    are_labels = all(not cell[:1] or cell[0].isalpha() for cells in table.text_columns.values() for cell in cells)
    return np.delete(table.values, reader.text_indices, axis=1) if are_labels and len(table.values) > 2 else None


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, csv.Error, zlib.error, lzma.LZMAError, zstd.ZstdError, SimulatorError) as error:
        raise SimulatorError(f"{path}: {error}") from None


def _iter_line_blocks(path: Path) -> Iterator[tuple[int, list[str], bool]]:
    """Yield the 1-based number of a block's first line, its lines, and whether the last one has a line ending."""
    line_number, pending = 1, ""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        for decoded in webencodings.iter_decode(iter(partial(file.read, BLOCK_BYTES), b""), "utf-8")[0]:
            if "\0" in decoded:
                raise SimulatorError("the file contains NUL bytes; expected text: save it as UTF-8")
            # Concatenated files have a byte order mark at the start of each part.
            text = pending + decoded.replace("\ufeff", "")
            end = len(text) - text.endswith("\r")  # The next block may start with the LF of this CRLF.
            *lines, pending = text[:end].replace("\r\n", "\n").replace("\r", "\n").split("\n")
            pending += text[end:]
            if len(pending) > MAX_LINE_LENGTH:
                raise SimulatorError(f"line {line_number} exceeds {MAX_LINE_LENGTH:,} characters; expected a table")
            if lines:
                yield line_number, lines, True
                line_number += len(lines)
    if pending:
        yield line_number, [pending.removesuffix("\r")], pending.endswith("\r")


def _read_head(path: Path) -> list[NumberedLine]:
    """Return the numbered non-blank lines of `path`, up to enough rows to infer the layout."""
    head: list[NumberedLine] = []
    row_count = length = 0
    for first_number, lines, _ in _iter_line_blocks(path):
        for number, line in enumerate(lines, first_number):
            if line.strip():
                head.append((number, line))
                if re.search(r"\d", strip_comment(line)):
                    row_count, length = row_count + 1, length + len(line)
            if row_count >= _HEAD_ROW_COUNT or (length > _HEAD_LENGTH and row_count > 3):
                return head
    return head


class _RowParser:
    """One pass over the rows of `reader`'s file, which converts the columns `indices`."""

    def __init__(self, reader: TextTableReader, indices: Sequence[int]) -> None:
        self.reader, self.layout, self.indices = reader, reader.layout, list(indices)
        self.is_text = [index in reader.text_indices for index in indices]
        self.sources = [self.layout.kept_indices[index] for index in indices]
        """The cell of each requested column, under the most recent header."""
        self.header_lines = set(reader.header_lines)
        self.footer_lines: list[str] = []
        self.truncated = False
        self.recent_rows: deque[str] = deque(maxlen=_REFERENCE_ROW_COUNT)
        self.pending_error: SimulatorError | None = None
        """Raised unless a header follows, which shows that the invalid line was a title."""
        self.has_decimal_commas = False
        self.grouped_cells: dict[str, tuple[int, str]] = {}
        """The first cell like 1,234 and the first like 1.234, by separator, with their line numbers."""

    def iter_chunks(self) -> Iterator[TextChunk]:
        for first_number, lines, is_terminated in _iter_line_blocks(self.reader.path):
            skipped_count = max(self.layout.first_row_line - first_number, 0)
            first_number, lines = first_number + skipped_count, lines[skipped_count:]
            if not lines or (not is_terminated and self._drop_if_truncated(first_number, lines[0])):
                continue
            chunk = self._convert_block(first_number, lines) or self._parse_lines(first_number, lines)
            if len(chunk.values):
                yield chunk
        if self.pending_error and not self.truncated:
            raise self.pending_error
        if ambiguous := self.grouped_cells.get("." if self.has_decimal_commas else ","):
            number, cell = ambiguous
            raise SimulatorError(
                f"line {number}: {cell} may be {cell.replace(',', '.')} or {re.sub('[,.]', '', cell)}; "
                "write every number with a decimal point and no thousands separator"
            )

    def _convert_block(self, first_number: int, lines: list[str]) -> TextChunk | None:
        """Return `lines` as converted by NumPy, or None if one is not a plain row."""
        if self.pending_error or self.has_decimal_commas or any("#" in line for line in lines):
            return None
        line_numbers = [number for number, line in enumerate(lines, first_number) if line and not line.isspace()]
        if not line_numbers:
            return None
        # Unrequested cells are read as empty strings, so that NumPy still checks the cell count of each row.
        formats = ["U0"] * self.layout.cell_count
        for source, is_text in zip(self.sources, self.is_text, strict=True):
            formats[source] = "O" if is_text else "f8"
        if "f8" not in formats:
            return None
        is_numeric = set(formats) == {"f8"}
        dtype = float if is_numeric else [(f"f{index}", code) for index, code in enumerate(formats)]
        try:
            rows = np.loadtxt(lines, dtype, None, self.layout.delimiter, quotechar='"', ndmin=2 if is_numeric else 1)
        except ValueError:
            return None
        if len(rows) != len(line_numbers) or (is_numeric and rows.shape[1] != len(formats)):
            return None
        self.recent_rows.extend(lines[number - first_number] for number in line_numbers[-_REFERENCE_ROW_COUNT:])
        if is_numeric:
            return TextChunk(rows[:, self.sources], np.array(line_numbers), {})
        values, text_columns = np.full((len(rows), len(self.sources)), np.nan), {}
        for position, (index, source) in enumerate(zip(self.indices, self.sources, strict=True)):
            if self.is_text[position]:
                text_columns[index] = np.array([cell.strip().strip('"') for cell in rows[f"f{source}"]], object)
            else:
                values[:, position] = rows[f"f{source}"]
        return TextChunk(values, np.array(line_numbers), text_columns)

    def _parse_lines(self, first_number: int, lines: list[str]) -> TextChunk:
        rows, line_numbers = [], []
        for number, line in enumerate(lines, first_number):
            if not (bare := strip_comment(line)):
                if "#" in line:
                    self.footer_lines.append(line.strip())
                    self._apply_header(number, line)
                continue
            try:
                row = self._parse_row(number, bare)
            except SimulatorError as error:
                if not self._apply_header(number, line) and line.strip() not in self.header_lines:
                    self._defer_error(error, split_cells(bare, self.layout.delimiter))
                continue
            if self.pending_error:
                raise self.pending_error
            rows.append(row)
            line_numbers.append(number)
            self.recent_rows.append(bare)
        shape = len(rows), len(self.indices)
        if not any(self.is_text):
            return TextChunk(np.array(rows, float).reshape(shape), np.array(line_numbers), {})
        cells = np.array(rows, object).reshape(shape)
        text_columns = {index: cells[:, at].copy() for at, index in enumerate(self.indices) if self.is_text[at]}
        cells[:, self.is_text] = np.nan
        return TextChunk(cells.astype(float), np.array(line_numbers), text_columns)

    def _parse_row(self, number: int, line: str) -> list[Any]:
        delimiter, cell_count = self.layout.delimiter, self.layout.cell_count
        cells = split_cells(line, delimiter)
        if delimiter and len(cells) < cell_count:
            cells += [""] * (min(line.count(delimiter) + 1, cell_count) - len(cells))
        if len(cells) != cell_count:
            reference = "the header" if self.layout.names else f"line {self.layout.first_row_line}"
            raise SimulatorError(
                f"line {number} has {len(cells)} values and {reference} has {cell_count}; "
                "complete or delete the row, and write decimal points"
            )
        row: list[Any] = []
        for source, is_text in zip(self.sources, self.is_text, strict=True):
            cell = cells[source]
            if is_text:
                row.append(cell)
            elif (value := parse_number(cell)) is not None:
                row.append(value)
                if len(cell) <= 8 and _GROUPED_THOUSANDS.fullmatch(cell):
                    self.grouped_cells.setdefault(cell[-4], (number, cell))
                elif "," in cell:
                    self.has_decimal_commas = True
            elif self.reader.allow_empty and cell.lower() in NULL_CELLS:
                row.append(np.nan)
            else:
                raise make_cell_error(number, cell)
        return row

    def _defer_error(self, error: SimulatorError, cells: list[str]) -> None:
        """Raise `error` for a line of `cells`, unless it may be the title of a next part or a truncated last row."""
        number_count = sum(parse_number(cell) is not None for cell in cells)
        is_title = number_count <= len(cells) / 2 and parse_number(cells[0]) is None
        is_title = is_title and len(cells) != self.layout.cell_count
        is_short = self.reader.drop_truncated and len(cells) < self.layout.cell_count and not is_title
        if self.truncated or not (is_title or is_short) or (is_short and self.pending_error):
            raise self.pending_error or error
        self.pending_error, self.truncated = self.pending_error or error, is_short

    def _apply_header(self, number: int, line: str) -> bool:
        """If `line` repeats the header, realign the following rows to it and return True."""
        if self.layout.names is None:
            return False
        expected = [name.casefold() for name in self.layout.names]
        if (match := SEXTRACTOR_LINE.match(line.strip())) and any(map(SEXTRACTOR_LINE.match, self.header_lines)):
            if expected[int(match[1]) - 1 :][:1] != [match[2].casefold()]:
                raise self._make_header_error(number)
            return False
        splits = [[name.casefold() for name in names] for names in split_header(line, self.layout.delimiter)]
        for names in splits:
            if sorted(names) == sorted(expected) and (names == expected or len(set(names)) == len(names)):
                if self.truncated and self.pending_error:
                    raise self.pending_error
                kept = [self.layout.kept_indices[index] for index in self.indices]
                self.sources = kept if names == expected else [names.index(expected[source]) for source in kept]
                self.pending_error = None
                return True
        if line.strip() not in self.header_lines:
            for names in splits:
                shared_count = len(set(names) & set(expected) - {""})
                if len(names) == len(expected) and shared_count >= min(len(expected) / 2, 2) and "=" not in line:
                    raise self._make_header_error(number)
        return False

    def _make_header_error(self, number: int) -> SimulatorError:
        names = " ".join((self.layout.names or ())[:8])
        return SimulatorError(
            f"line {number} is a header with other column names than the first ({names}); "
            "keep tables with different columns in separate files, or delete the line if it is a note"
        )

    def _drop_if_truncated(self, number: int, line: str) -> bool:
        """Return whether `line`, the last one and without a line ending, is cut inside its last number."""
        cells = split_cells(line, self.layout.delimiter)
        if len(cells) == self.layout.cell_count - 1 and line[-1] == self.layout.delimiter:
            cells.append("")
        elif line[-1:].isspace():
            return False
        if strip_comment(line) != line or len(cells) != self.layout.cell_count:
            return False
        if len(cells) - 1 in self.layout.text_indices:
            return False
        rows = [split_cells(row, self.layout.delimiter) for row in self.recent_rows]
        references = [row[-1] if len(row) == len(cells) else "" for row in rows] or cells[:-1]
        drop = self.reader.drop_truncated and bool(self.recent_rows)
        if not _is_truncated_number(cells[-1], references, is_strict=drop):
            return False
        if not drop:
            raise SimulatorError(
                f"line {number}: the last value {cells[-1]!r} is shorter than those before it, such as "
                f"{references[-1]!r}, and no line ending follows, so the file appears truncated; "
                "copy it again, or end the line if the value is complete"
            )
        if self.pending_error:
            raise self.pending_error
        self.truncated = True
        return True


def _is_truncated_number(cell: str, references: Sequence[str], is_strict: bool) -> bool:
    """Return whether `cell` has fewer digits than the format of the `references` gives.

    Typed numbers and spreadsheets omit trailing zeros, so a shorter number counts only if the references are
    formatted by a program. With `is_strict` it always counts.
    """
    if not cell:
        return bool(references) and all(references) and (is_strict or len(references) >= 20)
    parts = [match for reference in filter(None, references) if (match := _NUMBER_PARTS.fullmatch(reference))]
    if not parts:
        return False
    if not (own := _NUMBER_PARTS.fullmatch(cell)) or parse_number(cell) is None:
        return parse_number(cell) is None and cell.lower() not in NULL_CELLS and (is_strict or cell[-1] in "eEdD+-.")
    decimal_counts = [len(match[1]) for match in parts]
    min_decimals, is_fixed = min(decimal_counts), len(set(decimal_counts)) == 1
    is_formatted = is_strict or (min_decimals >= 4 and len(parts) > 1) or len(parts) >= 20
    if min_exponent_length := min(len(match[2] or "") for match in parts):
        return (is_formatted or (is_fixed and len(parts) >= 4)) and len(own[2] or "") < min_exponent_length
    if own[2]:
        return len(own[2]) == 3 and {len(match[2]) for match in parts if match[2]} == {4}
    keeps_zeros = is_fixed and any(match[1].endswith("0") for match in parts) and (is_formatted or len(parts) >= 4)
    if is_strict or keeps_zeros:
        return len(own[1]) < min_decimals
    return is_formatted and len(own[1]) <= min_decimals - 3
