"""A chain's text files, read through the table parser that the caller supplies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import webencodings

from lensloop.storage.chains.chain import ChainError

MAX_FILE_BYTES = 4 * 2**30
_SETTING = re.compile(r'"?#\s*(\w+)\s*=\s*([^#,;"\s]*)')
_COSMOSIS_HEADER = re.compile(r"\W*\w+--\w")
_LABEL_ROW = re.compile(r'"?labels"? *[,;\t]', re.IGNORECASE)
_WEIGHT_INDEX_ROW = re.compile(r'[^,;\t]*[,;\t]?[ "]*weights[\s,;"]*', re.IGNORECASE)


class TableParser(Protocol):
    """Parses a text table, and raises ValueError for an invalid one."""

    def __call__(self, path: Path, *, is_header: Callable[[Sequence[str]], bool] | None = None) -> Any:
        """Return a record with `values`, `names`, `header_lines`, `footer_lines` and `truncated`.

        Args:
            path: The file.
            is_header: Accepts the names of the header line. By default they must be distinct.
        """


@dataclass(frozen=True)
class Table:
    path: Path
    rows: np.ndarray
    """(row, column)."""
    header: tuple[str, ...] | None
    settings: dict[str, str]
    """The comments of the form `#key=value`, in lower case. The last value of a key is kept."""
    is_truncated: bool
    """Whether an incomplete last line was dropped."""


def require_size_limit(path: Path) -> None:
    """Raise ChainError if a file exceeds MAX_FILE_BYTES.

    Args:
        path: The file.
    """
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ChainError(
            f"{path} has {size / 2**30:.1f} GiB; the limit is {MAX_FILE_BYTES // 2**30} GiB: thin the chain"
        )


def read_text(path: Path) -> str:
    """Return the text of a metadata file.

    Args:
        path: The file.
    """
    require_size_limit(path)
    return "\n".join(webencodings.decode(path.read_bytes(), "utf-8")[0].splitlines())


def read_table(path: Path, parse_table: TableParser) -> Table:
    """Read one file of samples.

    Args:
        path: The file.
        parse_table: The text table parser.
    """
    require_size_limit(path)
    try:
        table = parse_table(path)
        header = table.names
        has_weight_index = any(map(_WEIGHT_INDEX_ROW.fullmatch, table.header_lines[1:]))
        if any(map(_LABEL_ROW.match, table.header_lines[1:])) or (has_weight_index and "" in (header or [""])):
            # anesthetic writes a row of names, a row of LaTeX labels, then the names of its index columns.
            table = parse_table(path, is_header=lambda names: not names[0] and names[-1].lower() != "weights")
            header = table.names
            if header and has_weight_index:
                header = (header[0] or "weights", *header[1:])
        elif any(map(_COSMOSIS_HEADER.match, table.header_lines)) and not (header and "--" in header[0]):
            # CosmoSIS's importance sampler repeats column names.
            table = parse_table(path, is_header=lambda names: bool(_COSMOSIS_HEADER.match(names[0])))
            header = table.names
    except ValueError as error:
        raise ChainError(str(error)) from None
    matches = filter(None, map(_SETTING.match, [*table.header_lines, *table.footer_lines]))
    return Table(path, table.values, header, {m[1].lower(): m[2].lower() for m in matches}, table.truncated)
