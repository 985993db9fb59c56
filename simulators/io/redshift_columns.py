"""Identify the columns of an n(z) table: redshift centres or edges, distributions, and uncertainties."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import format_names, resolve_name

MAX_ROWS = 10_000
MAX_NEGATIVE_FRACTION = 0.05
"""Noise takes a calibrated n(z) below zero. A larger negative fraction indicates a wrong column."""
MAX_MEAN_Z_ERROR = 0.003
"""A histogram is interpolated between its centres unless that shifts its mean redshift by more than this."""
_MAX_CORRELATION = 0.999
"""Distinct redshift bins are less correlated than this. An uncertainty that follows n(z) is not."""
_MAX_VALUE = 1e100
"""Products of larger values overflow, and those of values below its inverse underflow."""
_STEP_HALF_WIDTH = 1e-6
_Z_ROLES = ("z", "z_low", "z_high")
_Z = r"(z|redshifts?)"
_LOW, _HIGH = r"(lo|low|lower|min|left|start|begin|from|inf)", r"(hi|high|up|upper|max|right|end|stop|to|sup)"
_MID, _AFFIX = r"(mid(dle|point)?s?|cen(t|tres?|ters?)?)", r"(bin|edges?|bound|limit)*"
_COLUMN_PATTERNS = {
    "z": rf"(bin|mid|mean|photo?|true|source)?{_Z}(bin)?({_MID}|c|ctr|mean|s|grid|phot|true|spec)?|(bin)?{_MID}",
    "z_low": rf"({_Z}|bin|edge){_AFFIX}({_LOW}|l){_AFFIX}|{_LOW}{_AFFIX}({_Z}|bin|edge){_AFFIX}|left|lower",
    "z_high": rf"({_Z}|bin|edge){_AFFIX}({_HIGH}|[hru]){_AFFIX}|{_HIGH}{_AFFIX}({_Z}|bin|edge){_AFFIX}|right|upper",
    "z_edge": rf"{_Z}?(bin)?(edges?|bounds?|boundary)",
    "uncertainty": r".*(err|sigma|std|uncert|variance).*|.*(sig|var|unc|sd|rms)\d*|(sig|var|unc|sd|rms).*",
    "auxiliary": r"d(elta)?z|.*width|i|id|idx|index|row|.*(cum|cdf|tot|sum|comb|lens(?!ing|fit)).*|(nz?)?all",
    "distribution": r"(d?[np](of)?(dz|z)?|pdf|density|prob\w*|counts?|ngal|number|hist\w*|weights?)|(nz|dndz|pz).*",
}
_COUNT_NAME = re.compile(r"(?i)count|n_?gal|number|^hist")
_EDGE_COMMENT = re.compile(r"(?i)\b(lower|left|upper|right)[- _](\w+[- _])?(edge|bound|limit)|\bbin[ _]?start")
_LAYOUT = "write z, then one column of n(z) for each bin"


@dataclass(frozen=True)
class RedshiftTable:
    """A table as its file stores it."""

    path: Path
    names: Sequence[str] | None
    values: np.ndarray
    """(row, column)."""
    comments: Sequence[str] = ()
    text_indices: Sequence[int] = ()
    """Columns of notes, whose values are NaN."""

    def get_label(self, index: int) -> str:
        """Return the name of the column `index`, or its 1-based number without a header."""
        return self.names[index] if self.names else str(index + 1)

    def resolve_column(self, selector: str) -> int:
        """Return the index of the column that `selector` gives by name or by 1-based number."""
        column_count, is_number = self.values.shape[1], re.fullmatch(r"\d{1,9}", selector)
        if is_number and selector not in (self.names or ()) and 1 <= int(selector) <= column_count:
            return int(selector) - 1
        labels = [self.get_label(index) for index in range(column_count)]
        return labels.index(resolve_name(self.path, "column", selector, labels))


def classify_column(name: str) -> str:
    """Return the role that the column `name` implies, as a key of `_COLUMN_PATTERNS`, or "" for none."""
    normalised = re.sub(r"[\W_]", "", re.sub(r"\[.*", "", name)).lower()
    return next((role for role, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, normalised)), "")


def extract_distributions(table: RedshiftTable, selectors: Sequence[str]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return each redshift bin of `table` as its column's label, increasing z (z,), and unnormalised n(z) (z,).

    Args:
        table: The table.
        selectors: `z=COLUMN`, `z_low=COLUMN` or `z_high=COLUMN` declares a redshift column, and `COLUMN` selects a
            bin. Columns that are not declared or selected are inferred, or rejected if they are ambiguous.
    """
    path, values = table.path, table.values
    if min(values.shape) < 2 or len(values) > MAX_ROWS:
        raise SimulatorError(f"{path} has shape {values.shape}; {_LAYOUT}, in 2 to {MAX_ROWS:,} rows")
    roles = [classify_column(name) for name in table.names] if table.names else [""] * values.shape[1]
    z_indices, bin_indices = {}, []
    for selector in selectors:
        role, _, name = (part.strip() for part in selector.partition("="))
        if role.lower() in _Z_ROLES and name:
            z_indices[role.lower()] = table.resolve_column(name)
        else:
            bin_indices.append(table.resolve_column(selector))
    z_indices = z_indices or _infer_z_columns(table, roles)
    is_inferred = not bin_indices
    if is_inferred:
        bin_indices = _infer_bin_columns(table, roles, z_indices)
    if not (is_valid := np.abs(values[:, [*z_indices.values(), *bin_indices]], dtype=float) < _MAX_VALUE).all():
        raise SimulatorError(
            f"{path}: row {np.argwhere(~is_valid)[0, 0] + 1} is not finite, or exceeds {_MAX_VALUE:g}; correct it"
        )

    values = values[np.argsort(values[:, next(iter(z_indices.values()))], kind="stable")].astype(float)
    z, edges = _compute_grid(path, {role: values[:, index] for role, index in z_indices.items()})
    columns = {index: values[:, index] for index in bin_indices}
    for index, column in columns.items():
        total = np.trapezoid(column, z)
        if total < 1 / _MAX_VALUE or np.trapezoid(np.maximum(-column, 0), z) >= MAX_NEGATIVE_FRACTION * total:
            raise SimulatorError(f"{path}: column {table.get_label(index)} is zero or largely negative; {_LAYOUT}")
    if is_inferred:
        _check_inferred_bins(table, z, columns)

    n_of_z = values[:, bin_indices].T
    if edges is not None:
        is_count = [bool(_COUNT_NAME.search(table.get_label(index))) for index in bin_indices]
        z, n_of_z = _convert_histograms(z, edges, n_of_z, is_count)
    end = np.flatnonzero(n_of_z.any(axis=0))[-1] + 2
    return [(table.get_label(index), z[:end], row[:end]) for index, row in zip(bin_indices, n_of_z, strict=True)]


def _infer_z_columns(table: RedshiftTable, roles: list[str]) -> dict[str, int]:
    """Return the index of the centre, lower-edge and upper-edge columns that the header names; by default 0."""
    path = table.path
    z_indices = {role: roles.index(role) for role in _Z_ROLES if role in roles}
    index = roles.index("z_edge") if "z_edge" in roles else next(iter(z_indices.values()), 0)
    label = table.get_label(index)
    remedy = f'declare it, as "{path.name}[z={label}]" for centres or "{path.name}[z_low={label}]" for lower edges'
    for role in z_indices:
        if roles.count(role) > 1:
            labels = [table.get_label(index) for index, other in enumerate(roles) if other == role]
            raise SimulatorError(f"{path}: any of {format_names(labels)} may be the redshift column; {remedy}")
    if not z_indices.keys() - {"z"} and ("z_edge" in roles or any(map(_EDGE_COMMENT.search, table.comments))):
        raise SimulatorError(f"{path}: the header suggests that column {label} holds bin edges; {remedy}")
    previous, following = table.values[:-1], table.values[1:]
    is_unsorted = (following < previous).any(axis=0) & (following > previous).any(axis=0)
    if z_indices:
        # A title such as "Source redshifts" has as many words as a table may have columns.
        if is_unsorted[index] and not is_unsorted[0]:
            raise SimulatorError(
                f"{path}: column {label} is unsorted and the first column is sorted, so the header may be a title; "
                f'declare the redshift column, as "{path.name}[z=1]"'
            )
        return z_indices
    if roles[0] not in ("", "distribution") or is_unsorted[0]:
        raise SimulatorError(
            f"{path}: no column is named z, and the first, {label}, is unsorted or named as something else; "
            f'{_LAYOUT}, or declare the redshift column, as "{path.name}[z=2]"'
        )
    return {"z": 0}


def _infer_bin_columns(table: RedshiftTable, roles: list[str], z_indices: dict[str, int]) -> list[int]:
    """Return the columns that are neither redshifts nor uncertainties, if their names are those of sibling bins."""
    indices = [
        index
        for index, role in enumerate(roles)
        if index not in (*z_indices.values(), *table.text_indices)
        and role != "uncertainty"
        and not role.startswith("z")
    ]
    if not indices:
        raise SimulatorError(f"{table.path} has no column of n(z); {_LAYOUT}")
    if len(indices) == 1 or not table.names:
        return indices
    names = [table.names[index] for index in indices]
    templates = {re.sub(r"[\d.]+", "#", name.lower()) for name in names}
    is_numbered = len(templates) == 1
    if not is_numbered and (any(roles[index] for index in indices) or any("#" in name for name in templates)):
        raise _make_selection_error(table, indices, f"the columns {format_names(names)} may not all be redshift bins")
    matches = [re.fullmatch(r"(?i)bin_?(\d+)", name) for name in names]
    numbers = {index: int(match[1]) for index, match in zip(indices, matches, strict=True) if match}
    return sorted(indices, key=numbers.__getitem__) if len(numbers) == len(indices) else indices


def _check_inferred_bins(table: RedshiftTable, z: np.ndarray, columns: dict[int, np.ndarray]) -> None:
    """Raise if the values of a column show that it is not a redshift bin."""

    def reject_column(index: int, reason: str) -> None:
        others = [other for other in columns if other != index] or [index]
        raise _make_selection_error(table, others, f"column {table.get_label(index)} {reason}")

    for index, column in columns.items():
        steps = np.diff(column)
        is_parallel = len(z) > 3 and np.allclose(steps, np.diff(z), rtol=0.01)
        is_upper_edge = len(z) > 2 and np.allclose(column[:-1], z[1:], rtol=1e-3) and (column > z).all()
        if (steps > 0).all() and (is_parallel or is_upper_edge):
            raise SimulatorError(
                f"{table.path}: column {table.get_label(index)} is a second column of redshifts; name the columns "
                f'z_low and z_high in a header, or declare them, as "{table.path.name}[z_low=1, z_high=2]"'
            )
    # Numbered names already identify the columns as bins, and few rows show no reliable shape.
    if (
        len(columns) < 2
        or len(z) < 4
        or all(re.search(r"\d", table.names[i]) if table.names else False for i in columns)
    ):
        return
    for index, column in columns.items():
        if len(z) >= 8 and (np.diff(column) >= 0).all() and np.median(column) > 0.1 * column[-1]:
            reject_column(index, "never decreases, like a constant uncertainty or a cumulative distribution")
    for (first_index, first), (index, second) in itertools.combinations(columns.items(), 2):
        is_comparable = np.ptp(first) and np.ptp(second) and not np.array_equal(first, second)
        if is_comparable and np.corrcoef([second, first, np.sqrt(np.abs(first))])[0, 1:].max() > _MAX_CORRELATION:
            reject_column(index, f"is a function of column {table.get_label(first_index)}, like its uncertainty")
    total = sum(columns.values())
    for index, column in columns.items():
        if len(columns) > 2 and np.ptp(column) and np.corrcoef(column, total - column)[0, 1] > 1 - 1e-6:
            reject_column(index, "is the sum of the other bins")


def _make_selection_error(table: RedshiftTable, indices: list[int], reason: str) -> SimulatorError:
    example = f"{table.path.name}[{table.get_label(indices[0])}]"
    return SimulatorError(f'{table.path}: {reason}; select the column of each bin, as "{example}"')


def _compute_grid(path: Path, columns: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the centres (row,) and, for a histogram, the edges (2, row), from the sorted redshift `columns`."""
    low, high, edges = columns.get("z_low"), columns.get("z_high"), None
    if low is not None and high is not None:
        edges = np.array([low, high])
    elif "z" not in columns:
        (known,) = columns.values()
        steps = np.diff(known)
        if np.allclose(steps, np.median(steps), rtol=1e-3):
            steps[:] = np.median(steps)
        edges = np.array(
            [known, known + np.r_[steps, steps[-1]]] if high is None else [known - np.r_[steps[0], steps], known]
        )
    # Rounding aligns the grids of files that print the same redshifts with different precision.
    z = (columns["z"] if edges is None or "z" in columns else edges[0] + (edges[1] - edges[0]) / 2).round(7)
    if z[0] < 0 or (np.diff(z) <= 0).any():
        raise SimulatorError(f"{path} has negative or repeated redshifts; {_LAYOUT}")
    if edges is not None and ((widths := edges[1] - edges[0]) <= 0).any():
        raise SimulatorError(f"{path} has a row whose upper edge exceeds its lower by {widths.min():g}; swap them")
    return z, edges


def _convert_histograms(
    z: np.ndarray, edges: np.ndarray, heights: np.ndarray, is_count: list[bool]
) -> tuple[np.ndarray, np.ndarray]:
    """Return samples of z and n(z) whose linear interpolation has the mean redshift of the histograms `heights`."""
    widths = edges[1] - edges[0]
    if not np.allclose(widths, widths[0], rtol=1e-3):
        heights = np.where(np.array(is_count)[:, None], heights / widths, heights)
    exact_mean = (heights * widths) @ z / (heights @ widths)
    interpolated_mean = np.trapezoid(heights * z, z) / np.trapezoid(heights, z)
    if np.abs(exact_mean - interpolated_mean).max() <= MAX_MEAN_Z_ERROR:
        return z, heights
    samples = np.unique(np.add.outer(edges.round(7), [-_STEP_HALF_WIDTH, _STEP_HALF_WIDTH]).clip(0))
    rows = (np.searchsorted(edges[0], samples, side="right") - 1).clip(0)
    return samples, heights[:, rows] * ((samples >= edges[0, rows]) & (samples < edges[1, rows]))
