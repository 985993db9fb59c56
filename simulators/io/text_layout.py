"""Infer the delimiter, the columns and the header of a text table from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lensloop.simulators.errors import SimulatorError

NULL_CELLS = frozenset({"", "na", "n/a", "#n/a", "null", "none", "--", "<na>"})
SEXTRACTOR_LINE = re.compile(r"#\s+(\d+)\s+([A-Za-z]\S*)")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # A spreadsheet's #DIV/0! is an invalid cell, not a comment.
_QUOTED = re.compile(r'"[^"]*"')
_QUOTED_COMMENT = re.compile(r'\s*"#(?!N/A"|[A-Z/0]+[!?]"|\w+"[\s,;|"]+[-+−.]*\d)')
"""CSV writers quote a comment that holds a delimiter. Before a number, "#12" is a row's label."""
_CONTENT = re.compile(r'[^\s,;|"]')
_RULE = re.compile(r"[-=+:_|\s]*[-=]{3}[-=+:_|\s]*")
_NUMBER_SPELLINGS = str.maketrans({"−": "-", "D": "e", "d": "e", ",": "."})
_FORTRAN_EXPONENT = re.compile(r"([-+]?\d*\.\d+)([-+]\d{3})")  # The E edit descriptor omits E beyond 1e±99.
_VALUE_PREFIX = re.compile(r"\W{0,2}\d|#|(na|n/a|null|none|-+|\?)$", re.IGNORECASE)
_DECIMAL_COMMA_CELL = re.compile(r"[-−]?\d+(,\d+)?([eE][-+]?\d+)?")
_PROSE_WORDS = frozenset({"and", "are", "by", "for", "from", "in", "is", "of", "on", "the", "this", "using", "with"})
_DELIMITERS = (None, ";", "|", ",")
_SAMPLE_ROW_COUNT = 100

type NumberedLine = tuple[int, str]
type HeaderPredicate = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class TextLayout:
    """The structure of a text table. Column indices count the file's cells, dropped columns included."""

    delimiter: str | None
    """None means runs of white space."""
    first_row_line: int
    """The 1-based line number of the first row."""
    cell_count: int
    names: tuple[str, ...] | None
    kept_indices: tuple[int, ...]
    """All columns but a row index and unnamed empty ones."""
    text_indices: frozenset[int]


def parse_number(cell: str) -> float | None:
    """Return the value of `cell` in Python, Fortran or decimal-comma notation, or None if it is not a number."""
    if "_" in cell or cell.endswith(","):
        return None
    try:
        return float(cell)
    except ValueError:
        match = _FORTRAN_EXPONENT.fullmatch(cell)
        try:
            return float(f"{match[1]}e{match[2]}" if match else cell.translate(_NUMBER_SPELLINGS))
        except ValueError:
            return None


def strip_comment(line: str) -> str:
    """Return `line` up to its first unquoted `#`; "" for a quoted comment, delimiters alone or a horizontal rule."""
    if line.strip() == '""':
        return "nan"  # CSV writers quote the empty cell of a one-column table, to tell it from a blank line.
    if _QUOTED_COMMENT.match(line):
        return ""
    if "#" in line and (match := _COMMENT.search(_QUOTED.sub(lambda quoted: "_" * len(quoted[0]), line))):
        line = line[: match.start()]
    return line if _CONTENT.search(line) and not _RULE.fullmatch(line) else ""


def split_cells(line: str, delimiter: str | None) -> list[str]:
    """Return the stripped cells of `line`, without trailing empty ones. `delimiter` None means white space."""
    if '"' in line:
        line = line if delimiter else " ".join(line.split())
        cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True), [])
    elif delimiter is None:
        return line.split()
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def split_header(line: str, delimiter: str | None) -> list[list[str]]:
    """Return each way to split `line`, a comment or not, into names: by the rows' `delimiter` first."""
    text = re.sub(r'^ *("?)[#%][#% ]*', r"\1", line)
    splits = [split_cells(text, mark) for mark in (delimiter or "\t", ",", ";", "|") if mark in text]
    if text.lstrip().startswith("|") and delimiter != "|":
        splits.insert(0, split_cells(text.strip().strip("|"), "|"))
    return [names for names in (*splits, split_cells(text, None)) if any(map(str.isalnum, "".join(names)))]


def make_cell_error(line_number: int, cell: str) -> SimulatorError:
    """Return the error for a `cell` of line `line_number` that should be a number."""
    fault = f"{cell[:40]!r} is not a number" if cell else "a value is missing"
    return SimulatorError(f"line {line_number}: {fault}; correct it, or start a line of text with #")


def infer_layout(lines: Sequence[NumberedLine], allow_text: bool, is_header: HeaderPredicate | None) -> TextLayout:
    """Infer a table's layout.

    Args:
        lines: The first non-blank lines of the file, each with its 1-based number.
        allow_text: Whether a column of mostly non-numeric cells is a text column.
        is_header: Accepts the names of the header line; None accepts any.
    """
    content = [(number, bare) for number, line in lines if (bare := strip_comment(line))]
    if not content:
        raise SimulatorError("the file holds no numbers; write rows separated by spaces, tabs or commas")
    delimiter = _infer_delimiter([line for _, line in content[-_SAMPLE_ROW_COUNT:]])
    rows = [(number, split_cells(line, delimiter)) for number, line in content]
    sample = [cells for _, cells in rows[-_SAMPLE_ROW_COUNT:] if _count_numbers(cells)]
    if not sample:
        raise SimulatorError(f"no row holds numbers; {make_cell_error(rows[-1][0], rows[-1][1][0])}")
    # Titles are in the minority among the lines with a number, or else have more text than the rows.
    patterns = Counter((_find_text_indices(cells), len(cells)) for cells in sample)
    text_indices, typical_count = max(patterns, key=lambda key: (patterns[key], -len(key[0]), key[1]))
    if not allow_text and (numeric := [count for indices, count in patterns if not indices]):
        text_indices, typical_count = frozenset(), numeric[0]

    start = next(index for index, (_, cells) in enumerate(rows) if _is_row(cells, text_indices, typical_count))
    if _is_numbered_header(rows[start][1]) and start + 1 < len(rows):
        start += 1
    first_row_line, first_row = rows[start]
    if text_indices and not allow_text:
        raise make_cell_error(first_row_line, first_row[min(text_indices)])
    body = [cells for _, cells in rows[start:]]
    # Trailing empty cells are not counted, so the header may name more columns than a row fills.
    min_count = len(first_row)
    max_count = content[start][1].count(delimiter) + 1 if delimiter else min_count
    for position, (number, cells) in enumerate(rows[:start]):
        # In one column, a fraction between a one-word header and the rows is a value with a remark.
        follows_name = min_count == 1 and position > 0 and len(rows[position - 1][1]) == 1
        if _is_damaged_row(cells, min_count, text_indices) or (
            follows_name and len(cells) <= 2 and _has_fraction(cells)
        ):
            invalid = (cell for index, cell in enumerate(cells) if index not in text_indices)
            raise make_cell_error(number, next((cell for cell in invalid if parse_number(cell) is None), ""))

    above = [(number, line) for number, line in lines if number < first_row_line]
    has_row_labels = 0 in text_indices or content[start][1].lstrip().startswith('"')
    names = _find_sextractor_names(above, min_count) or _find_header(
        above, delimiter, range(min_count, max(min_count, max_count) + 1), has_row_labels, is_header
    )
    if names and len(names) < min_count:
        raise SimulatorError(
            f"line {first_row_line} has {min_count} values and the header has {len(names)} names; "
            "give every column a name, and write decimal points"
        )
    cell_count = len(names) if names else max(len(cells) for cells in body if len(cells) <= max(min_count, max_count))
    filled = {index for cells in body for index, cell in enumerate(cells) if cell}
    kept = [index for index in range(cell_count) if index in filled or (names and names[index])]
    if names and not names[0] and kept[0] == 0 and len(kept) > 1:
        kept.pop(0)  # pandas and R write the row index as an unnamed first column.
    return TextLayout(delimiter, first_row_line, cell_count, names, tuple(kept), text_indices)


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(parse_number(cell) is not None for cell in cells)


def _find_text_indices(cells: Sequence[str]) -> frozenset[int]:
    return frozenset(
        index for index, cell in enumerate(cells) if parse_number(cell) is None and cell.lower() not in NULL_CELLS
    )


def _is_row(cells: Sequence[str], text_indices: frozenset[int], typical_count: int) -> bool:
    own_text_indices = _find_text_indices(cells)
    return (
        own_text_indices <= text_indices
        and (not own_text_indices or len(cells) >= typical_count or not cells[-1].isdigit())
        and _count_numbers(cells) > 0
    )


def _is_numbered_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` is the header that pandas writes for unnamed columns: `,0,1,2`."""
    return list(cells) == ["", *map(str, range(len(cells) - 1))]


def _infer_delimiter(sample: Sequence[str]) -> str | None:
    """Return the delimiter that splits the `sample` lines into the most numbers, and then the least text."""
    bare = [line.strip() for line in sample]
    has_title = len(bare) > 1 and not _count_numbers(bare[0].split(",")) and "," not in bare[0] and " " not in bare[0]
    if all(map(_DECIMAL_COMMA_CELL.fullmatch, bare[has_title:])) and (
        has_title or any(re.search(r",0\d|^[-−]0,", line) for line in bare)
    ):
        return None  # One column with decimal commas: a second column of integers would have no leading zeros.

    def score_delimiter(delimiter: str | None) -> tuple[int, int]:
        # Wide rows are cut short, since their first cells decide as well as all of them.
        rows = [split_cells(line[:2000], delimiter) for line in sample]
        counts = [(_count_numbers(cells), len(cells)) for cells in rows]
        return sum(count for count, _ in counts), sum(count - total for count, total in counts if count)

    best = max(_DELIMITERS, key=score_delimiter)
    if best is not None or score_delimiter("\t")[0] == 0:
        return best
    # Tabs delimit cells, which may be empty or hold spaces, unless they only align the columns.
    rows = [line for line in sample if any(_count_numbers(split_cells(line[:2000], mark)) for mark in ("\t", None))]
    tab_counts = Counter(line.count("\t") for line in rows[-_SAMPLE_ROW_COUNT // 2 :])
    (tab_count, frequency), *_ = tab_counts.most_common()
    is_regular = tab_count > 0 and frequency >= 0.66 * tab_counts.total()
    cells = [cell.split() for line in rows for cell in split_cells(line, "\t")]
    has_joined_numbers = any(len(words) > 1 and _count_numbers(words) == len(words) for words in cells)
    is_padded = all("\t\t" in line.strip() or line.startswith("\t") for line in rows) and not any(
        line.count("\t") == tab_count for line in sample if line not in rows
    )
    return "\t" if is_regular and not has_joined_numbers and not is_padded else None


def _is_damaged_row(cells: Sequence[str], cell_count: int, text_indices: frozenset[int]) -> bool:
    """Return whether a line above the rows is a row with a typing error, which must not be skipped as a title."""
    if _is_numbered_header(cells) or (cell_count > 1 and not any(map(str.isdigit, "".join(cells)))):
        return False
    numeric = [cell for index, cell in enumerate(cells) if index not in text_indices]
    resemble_values = [bool(_VALUE_PREFIX.match(cell)) for cell in numeric if cell]
    if not resemble_values:
        return False
    if all(resemble_values) or (len(resemble_values) > 2 and sum(resemble_values) > 0.7 * len(resemble_values)):
        return len(cells) >= cell_count or not text_indices
    return len(cells) == cell_count and (resemble_values[0] or _has_fraction(numeric))


def _has_fraction(cells: Sequence[str]) -> bool:
    return any(parse_number(cell) is not None and not cell.isdigit() for cell in cells)


def _find_sextractor_names(above: Sequence[NumberedLine], cell_count: int) -> tuple[str, ...] | None:
    """Return the names of `#  1 NAME` lines. Skipped numbers are the elements of a vector column: NAME_1, ..."""
    entries = [(int(match[1]), match[2]) for _, line in above if (match := SEXTRACTOR_LINE.match(line.strip()))]
    positions = [position for position, _ in entries]
    if len(entries) < 2 or positions[0] != 1 or positions != sorted(set(positions)) or positions[-1] > cell_count:
        return None
    ends = [*positions[1:], cell_count + 1]
    return tuple(
        f"{name}_{offset}" if offset else name
        for (position, name), end in zip(entries, ends, strict=True)
        for offset in range(end - position)
    )


def _find_header(
    above: Sequence[NumberedLine],
    delimiter: str | None,
    cell_counts: range,
    has_row_labels: bool,
    is_header: HeaderPredicate | None,
) -> tuple[str, ...] | None:
    """Return the names of the line in `above` that is most likely the header, and the nearest among equals."""
    candidates = []
    for number, line in above:
        is_comment = not strip_comment(line)
        if re.match(r'"?sep=', line) or (is_comment and re.match(r"[#\s]*[^\s,;]+\s*=", line)):
            continue
        for rank, names in enumerate(split_header(line, delimiter)):
            if has_row_labels and line.startswith('"') and len(names) == cell_counts.start - 1:
                names = ["", *names]  # R's write.table gives the row labels no header cell.
            named = [name for name in names if name]
            fits = len(names) in cell_counts
            if is_header is None:
                are_units = all(name[0] in "[(" for name in named)
                are_values = _count_numbers(named) == len(named) and not _is_numbered_header(names)
                if not fits or len(set(named)) < len(named) or are_units or are_values:
                    continue
            elif not is_header(names):
                continue
            is_prose = not _PROSE_WORDS.isdisjoint(name.lower() for name in names) or names[0].endswith(":")
            has_sections = "--" in names[0].strip("-")  # CosmoSIS: section--name.
            priority = (fits, len(named) > len(names) / 2, not is_prose, has_sections, not is_comment, number, -rank)
            candidates.append((priority, tuple(names)))
    return max(candidates)[1] if candidates else None
