"""Detect galaxies that a catalogue holds twice, in constant memory."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.observation.catalogues.selection import Rows

MAX_DUPLICATE_FRACTION = 0.01
"""A few repeated rows are harmless. More would understate the shape noise."""
_SAMPLE_SIZE = 4096
_MULTIPLIERS = {"ra": 0x9E3779B97F4A7C15, "dec": 0xC2B2AE3D27D4EB4F, "e1": 0xD6E8FEB86659FD93}


class DuplicateDetector:
    """Keeps the rows with the smallest hashes. Copies of a row have one hash, so they are sampled together.

    Args:
        file_names: The catalogue's files, for error messages.
    """

    def __init__(self, file_names: Sequence[str]) -> None:
        self._file_names = file_names
        self._hashes, self._file_indices = np.empty(0, np.uint64), np.empty(0, int)
        self._threshold = np.uint64(2**64 - 1)
        self._checksums: Counter[int] = Counter()

    def add_rows(self, file_index: int, rows: Rows) -> None:
        """Sample `rows` of the file `file_index`."""
        hashes = np.zeros(len(rows["ra"]), np.uint64)
        for role, multiplier in _MULTIPLIERS.items():
            # Rounding to float32 also matches a copy that was saved in single precision.
            hashes += rows[role].astype(np.float32).view(np.uint32) * np.uint64(multiplier)
        self._checksums[file_index] = (self._checksums[file_index] + int(hashes.sum())) % 2**64
        sampled = hashes[hashes <= self._threshold]
        self._hashes = np.r_[self._hashes, sampled]
        self._file_indices = np.r_[self._file_indices, np.full(len(sampled), file_index)]
        if len(self._hashes) > 2 * _SAMPLE_SIZE:
            self._threshold = np.partition(self._hashes, _SAMPLE_SIZE)[_SAMPLE_SIZE]
            is_kept = self._hashes <= self._threshold
            self._hashes, self._file_indices = self._hashes[is_kept], self._file_indices[is_kept]

    def require_unique(self) -> None:
        """Raise if two files hold the same rows, or if more than `MAX_DUPLICATE_FRACTION` of all rows are repeats."""
        first_indices: dict[int, int] = {}
        for index, checksum in self._checksums.items():
            if checksum and (first := first_indices.setdefault(checksum, index)) != index:
                raise SimulatorError(
                    f"{self._file_names[first]} and {self._file_names[index]} hold the same galaxies, which would be "
                    "counted twice; list each file once"
                )
        order = np.argsort(self._hashes, kind="stable")
        repeats = np.flatnonzero(np.diff(self._hashes[order]) == 0)
        if len(repeats) > MAX_DUPLICATE_FRACTION * len(order):
            indices = sorted(set(self._file_indices[order[repeats[0] : repeats[0] + 2]].tolist()))
            raise SimulatorError(
                f"about {len(repeats) / len(order):.0%} of the rows repeat a galaxy, as in "
                f"{' and '.join(self._file_names[index] for index in indices)}, and would be counted twice; "
                "remove the duplicates"
            )
