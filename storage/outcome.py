"""The result of one simulation, as a store takes it. Workers load this, so it needs NumPy alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np


@dataclass(slots=True)
class Outcome:
    """One simulation's result, its `row` in the store, and the values of the columns of the same names."""

    row: int
    summary: np.ndarray | None
    """Finite float64 values, (realisation, feature); None if the simulation failed."""
    attempts: int = 1
    started: float = np.nan
    finished: float = np.nan
    worker: str = ""
    message: str = ""
    output: str = ""
    maps: Mapping[str, np.ndarray] | None = None
    dependencies: Mapping[str, Mapping[str, str]] | None = None
    """The digests of the files that the simulator has read or executed, by stage and file name. No column has them."""
    fast: np.ndarray | None = None
    """The fast parameters' values, (realisation, fast parameter); None if those in the row's `theta` hold for all."""
    digest: int = 0
    """Of the slow stage's result, for a row with the matched seed; otherwise 0."""

    def select_realisations(self, selection: np.ndarray) -> Self:
        """Return a copy with the realisations `selection`: a mask or indices."""
        assert self.summary is not None
        return replace(self, summary=self.summary[selection], fast=None if self.fast is None else self.fast[selection])

    def append_realisations(self, other: Outcome) -> Self:
        """Return a copy whose realisations are followed by those of `other`. Both or neither must have `fast`."""
        assert self.summary is not None and other.summary is not None and (self.fast is None) == (other.fast is None)
        fast = None if self.fast is None or other.fast is None else np.concatenate([self.fast, other.fast])
        return replace(self, summary=np.concatenate([self.summary, other.summary]), fast=fast)
