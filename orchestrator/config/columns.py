"""Find the parameters among the columns of a user's table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lensloop.orchestrator.errors import InputError
from lensloop.simulators.io.text import TextTable, TextTableReader, read_text_table

_AGGREGATE_LABELS = frozenset({"total", "sum", "mean", "average", "median", "std", "min", "max"})


def read_parameter_table(path: Path, required_names: Iterable[str], example: str) -> tuple[TextTable, tuple[str, ...]]:
    """Return a text table of simulations, and its columns' names.

    Args:
        path: The table. It may have columns of text, and empty cells.
        required_names: The header is the line that has these names, in any letter case.
        example: A valid header, for the error message.
    """
    folded_names = {name.casefold() for name in required_names}
    table = read_text_table(
        path, allow_text=True, allow_empty=True, is_header=lambda names: folded_names <= set(map(str.casefold, names))
    )
    # Where no line names every parameter, the generic header shows which one is missing.
    if not (names := table.names or TextTableReader(path, allow_text=True, allow_empty=True).names):
        raise InputError(f"{path} has no header; start it with the line: {example}")
    for cells in table.text_columns.values():
        if rows := [row for row, cell in enumerate(cells) if cell.casefold().rstrip(":") in _AGGREGATE_LABELS]:
            raise InputError(
                f"{path}: line {table.line_numbers[rows[0]]} is labelled {cells[rows[0]]!r}, so it is not a "
                "simulation; delete it, or rename it if it is one"
            )
    return table, names


def find_parameter_columns(
    path: Path,
    names: Sequence[str],
    known_names: Collection[str],
    required_names: Collection[str],
    text_columns: Mapping[int, np.ndarray] | None = None,
) -> dict[str, int]:
    """Return the index of the column of each known name that has one. Letter case only breaks ties.

    Args:
        path: The table, for error messages.
        names: Its columns' names.
        known_names: The names to find.
        required_names: Those that must have a column.
        text_columns: The cells of each column of text, by index. No known name may have one.
    """
    indices = {}
    for name in known_names:
        matches = [index for index, given in enumerate(names) if given == name] or [
            index
            for index, given in enumerate(names)
            if given.casefold() == name.casefold() and given not in known_names
        ]
        if len(matches) > 1:
            raise InputError(f"{path} has {len(matches)} columns called {name}; keep one")
        if matches and text_columns and matches[0] in text_columns:
            raise InputError(f"{path}: column {name} holds {text_columns[matches[0]][0]!r}; expected numbers")
        if matches:
            indices[name] = matches[0]
        elif name in required_names:
            raise InputError(f"{path} has no column {name}, only {format_names(names)}; name one for each parameter")
    return indices


def format_names(names: Sequence[str]) -> str:
    """Return `names` as a list for a message, without the middle of a long one."""
    return ", ".join(names if len(names) <= 16 else [*names[:8], "...", *names[-3:]])
