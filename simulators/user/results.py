"""Validate what a simulator returns, and describe how one call fails."""

import re
import signal
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

MAX_VALUES = 2**25
COORDINATE_REMEDY = (
    "Each row is read as one noise realisation of the whole data vector. "
    "Return or write only the values, as one row or one column, without coordinates such as ell or theta"
)
_MIN_CONCLUSIVE_ROWS = 12
"""This many independent realisations are in increasing order with probability 1/12! = 2e-9."""


class ResultError(Exception):
    """One simulation produced no valid result."""


class UnfinishedError(ResultError):
    """A program stopped itself after a checkpoint, as many do before a time limit, and must run again."""


class ExitError(ResultError):
    """A process ended without a result. A negative `code` is a signal, as in `subprocess`."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with status {self.code}"
        return f"ended by signal {-self.code} ({signal.strsignal(-self.code)})"

    @property
    def is_from_outside(self) -> bool:
        """Whether it was killed, as for memory or by a batch system. Shells report that as 128 + the signal."""
        return any(self.code in (-number, 128 + number) for number in (signal.SIGKILL, signal.SIGTERM))


def validate_summary(result: Any) -> np.ndarray:
    """Return `result`, one data vector or several, as finite float64 of shape (realisation, feature)."""
    values = _convert_to_array(result, "biuf")
    if values.ndim > 2 or not 0 < values.size <= MAX_VALUES:
        raise ResultError(
            f"returned shape {values.shape}; return a vector or (realisation, feature), of 1 to {MAX_VALUES:,} values"
        )
    summary = np.atleast_2d(values.astype(np.float64))
    if np.ma.is_masked(result) or not np.isfinite(summary).all():
        raise ResultError("returned NaN, infinite or masked values")
    if len(summary) >= _MIN_CONCLUSIVE_ROWS and summary.shape[1] == 2 and (np.diff(summary[:, 0]) > 0).all():
        raise ResultError(f"returned shape {summary.shape} with an increasing first column. {COORDINATE_REMEDY}")
    return summary


def join_summaries(results: Iterable[Any]) -> tuple[np.ndarray, list[int]]:
    """Return the `results` of one simulation's fast draws as (realisation, feature), and each one's row count."""
    blocks: list[np.ndarray] = []
    value_count = 0
    for result in results:
        blocks.append(block := validate_summary(result))
        if block.shape[1] != blocks[0].shape[1]:
            raise ResultError(f"returned {blocks[0].shape[1]} values in one fast draw, and {block.shape[1]} in another")
        if (value_count := value_count + block.size) > MAX_VALUES:
            raise ResultError(f"returned over {MAX_VALUES:,} values in its fast draws; lower simulator.fast_draws")
    return np.concatenate(blocks), [len(block) for block in blocks]


def may_hold_coordinates(summary: np.ndarray) -> bool:
    """Return whether `summary`, of shape (realisation, feature), looks like a table with a column or row of ell."""
    row_count, column_count = summary.shape
    if 2 <= row_count <= 4 and column_count >= 4 and (np.diff(summary[0]) > 0).all():
        return True
    for column in summary.T[:3]:
        for steps in (np.diff(column), -np.diff(column)):
            # Tomographic tables repeat their coordinates for each pair of bins.
            period = 1 + int(np.argmax(np.append(steps, 0) <= 0))
            if period >= 3 and np.array_equal(column, np.resize(column[:period], row_count)):
                return True
    return False


def find_coordinates(summary: np.ndarray, other_summary: np.ndarray) -> str | None:
    """Name a column or row that varies within a result but not between seeds, which no noise realisation does.

    Args:
        summary: One result, of shape (realisation, feature).
        other_summary: The result at the same point with another seed.
    """
    if summary.shape != other_summary.shape or np.array_equal(summary, other_summary):
        return None
    for axis, label in enumerate(("column", "row")):
        is_coordinate = (summary == other_summary).all(axis) & (np.ptp(summary, axis) > 0)
        if is_coordinate.any():
            return f"{label} {is_coordinate.argmax() + 1}"
    return None


def validate_maps(result: Any) -> dict[str, np.ndarray]:
    """Return `result`, an array or a mapping of them, as named numeric arrays. A single array is named `map`."""
    maps = result if isinstance(result, Mapping) else {"map": result}
    for name in maps:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name)):
            raise ResultError(f"returned a map called {name!r}; use letters, digits and underscores")
    return {name: _convert_to_array(values, "biufc") for name, values in maps.items()}


def _convert_to_array(result: Any, kinds: str) -> np.ndarray:
    try:
        values = np.asarray(result)
    except ValueError:
        raise ResultError("returned rows of different lengths") from None
    if values.dtype.kind not in kinds:
        type_name = f"{values.dtype} values" if isinstance(result, np.ndarray | list | tuple) else type(result).__name__
        raise ResultError(f"returned {type_name}, and not an array of real numbers")
    return values
