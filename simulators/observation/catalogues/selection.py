"""Select a catalogue's usable rows, in chunks, and assign them to redshift bins."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import format_names
from lensloop.simulators.observation.catalogues.assembly import open_catalogue
from lensloop.simulators.observation.catalogues.columns import map_columns
from lensloop.simulators.observation.settings import CatalogueSettings
from lensloop.simulators.settings import MAX_BINS
from lensloop.simulators.survey.maps import MAX_SHEAR
from lensloop.simulators.survey.masks import Mask

_MAX_CALIBRATION = 90.0
"""A response or a bias of this magnitude is a null value, such as -99."""
_MAX_ANGLE_DEG = 720.0

type Rows = dict[str, np.ndarray]
"""Columns of one length, by role. Positions are in degrees, and "bin" is the index of the redshift bin."""


class Catalogue:
    """The files of a catalogue. Each iteration reads them again.

    Args:
        settings: The `[observation]` table.
        directory: The base of relative paths.
        bin_count: The number of n(z).
        mask: Galaxies outside it are dropped.

    Attributes:
        name: The files, for error messages.
        columns: The columns of the first file. All files have the same roles.
        row_counts: After `iter_rows`, the number of rows in all, unselected, missing, masked and used.
    """

    def __init__(self, settings: CatalogueSettings, directory: str | Path, bin_count: int, mask: Mask | None) -> None:
        self.settings, self.bin_count, self._mask = settings, bin_count, mask
        self.name = format_names(settings.catalogue or (), 3)
        self._tables = [open_catalogue(Path(directory, name), settings, directory) for name in settings.catalogue or ()]
        self._column_maps = [map_columns(table, settings) for table in self._tables]
        self.columns = self._column_maps[0]
        for table, columns in zip(self._tables, self._column_maps, strict=True):
            differences = sorted(columns.roles.keys() ^ self.columns.roles.keys())
            differences += ["distortions"] * (columns.is_distortion != self.columns.is_distortion)
            differences += ["the selection response"] * (
                columns.sheared_names.keys() != self.columns.sheared_names.keys()
            )
            if differences:
                raise SimulatorError(
                    f"only one of {self._tables[0].path} and {table.path} has a column for {differences[0]}; "
                    "give every file the same columns"
                )
        self._bin_labels = self._find_bin_labels()
        self.row_counts: Counter[str] = Counter()

    def iter_rows(self) -> Iterator[tuple[int, Rows]]:
        """Yield the index of a file and a chunk of its selected rows."""
        self.row_counts = Counter()
        for file_index, chunk in self._iter_chunks(include_sheared=False):
            yield file_index, self._select_rows(file_index, chunk, self.row_counts)
        self._check_row_counts()

    def iter_sheared_selections(self) -> Iterator[tuple[str, Rows]]:
        """Yield a shear, and a chunk of rows with unsheared shapes that are selected and weighted as if sheared."""
        for file_index, chunk in self._iter_chunks(include_sheared=True):
            for shear, counterparts in self._column_maps[file_index].sheared_names.items():
                sheared_chunk = chunk | {name: chunk[counterpart] for name, counterpart in counterparts.items()}
                yield shear, self._select_rows(file_index, sheared_chunk, Counter())

    def _iter_chunks(self, include_sheared: bool) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        for file_index, (table, columns) in enumerate(zip(self._tables, self._column_maps, strict=True)):
            names = [*columns.roles.values(), *columns.cuts]
            if include_sheared:
                names += [name for counterparts in columns.sheared_names.values() for name in counterparts.values()]
            for chunk in table.iter_chunks(names):
                yield file_index, chunk

    def _select_rows(self, file_index: int, chunk: Mapping[str, np.ndarray], row_counts: Counter[str]) -> Rows:
        """Return the usable rows of `chunk`, and add each row's outcome to `row_counts`."""
        columns = self._column_maps[file_index]
        rows = {role: chunk[name] for role, name in columns.roles.items()}
        rows |= {role: rows[role] * scale for role, scale in columns.scales.items() if scale != 1}
        rows["bin"] = self._assign_bins(rows, file_index)
        is_kept = rows["bin"] >= 0
        for name, (low, high) in columns.cuts.items():
            is_kept &= (chunk[name] >= low) & (chunk[name] <= high)

        def drop_rows_unless(is_valid: np.ndarray, reason: str) -> None:
            row_counts[reason] += int(np.count_nonzero(is_kept & ~is_valid))
            np.logical_and(is_kept, is_valid, out=is_kept)

        row_counts.update(rows=len(is_kept), missing=0, unselected=len(is_kept) - int(np.count_nonzero(is_kept)))
        if "weight" in rows and not _are_all_within(rows["weight"], 0, np.inf):
            drop_rows_unless(rows["weight"] != 0, "unselected")
            drop_rows_unless((rows["weight"] > 0) & (rows["weight"] < np.inf), "missing")
        for role in rows.keys() - {"weight", "bin", "z"}:
            limit = _MAX_ANGLE_DEG if role in ("ra", "dec") else MAX_SHEAR if role[0] == "e" else _MAX_CALIBRATION
            if not _are_all_within(rows[role], -limit, limit):
                drop_rows_unless(np.abs(rows[role]) < limit, "missing")
        if not _are_all_within(rows["dec"], -90, 90) and (is_invalid := is_kept & (np.abs(rows["dec"]) > 90)).any():
            raise SimulatorError(
                f"{self._tables[file_index].path} has a DEC of {rows['dec'][is_invalid][0]:g}°; expected -90° to 90°: "
                "check observation.columns.ra and dec, or exclude such rows with observation.cuts"
            )
        if self._mask:
            is_observed = np.zeros_like(is_kept)
            is_observed[is_kept] = self._mask.get_coverage(rows["ra"][is_kept], rows["dec"][is_kept]) > 0
            drop_rows_unless(is_observed, "masked")
        row_counts["used"] += int(np.count_nonzero(is_kept))
        return rows if is_kept.all() else {role: values[is_kept] for role, values in rows.items()}

    def _assign_bins(self, rows: Rows, file_index: int) -> np.ndarray:
        """Return each row's redshift bin, or -1."""
        if edges := self.settings.z_edges:
            # Photometric redshifts lie on a grid that includes the edges, so round-off must not decide their bin.
            indices = np.searchsorted(np.array(edges, np.float32), rows["z"].astype(np.float32)) - 1
            return np.where(indices < self.bin_count, indices, -1)
        if not self._bin_labels:
            return np.full(len(rows["ra"]), file_index if self.bin_count > 1 else 0)
        indices = np.full(len(rows["ra"]), -1)
        for index, label in enumerate(self._bin_labels):
            indices[rows["bin"] == label] = index
        return indices

    def _find_bin_labels(self) -> Sequence[float]:
        """Return the values of the bin column in the order of the n(z); none if `z_edges` or the files give bins."""
        settings, roles = self.settings, self.columns.roles
        expectation = f"the survey has {self.bin_count} n(z)"
        for role, key, count in (
            ("z", "z_edges", settings.z_edges and len(settings.z_edges) - 1),
            ("bin", "bin_labels", settings.bin_labels and len(settings.bin_labels)),
        ):
            if count and role not in roles:
                raise SimulatorError(f"observation.{key} needs a column; name it with observation.columns.{role}")
            if count and count != self.bin_count:
                raise SimulatorError(
                    f"observation.{key} makes {count} bin(s), but {expectation}; give one n(z) for each"
                )
            if count:
                return settings.bin_labels or ()
        if "bin" not in roles:
            if self.bin_count not in (1, len(self._tables)):
                raise SimulatorError(
                    f"{expectation}, but nothing assigns the galaxies of {self.name} to bins; set observation.z_edges, "
                    "observation.columns.bin or observation.bin_file, or give one file for each bin"
                )
            return ()
        labels: set[float] = set()
        for table, columns in zip(self._tables, self._column_maps, strict=True):
            for chunk in table.iter_chunks([name := columns.roles["bin"]]):
                if len(labels) <= MAX_BINS:
                    labels.update(np.unique(chunk[name][chunk[name] >= 0]).tolist())
        if len(labels) != self.bin_count:
            raise SimulatorError(
                f"{roles['bin']} in {self.name} has the labels "
                f"{format_names([f'{label:g}' for label in sorted(labels)], 8)}, but {expectation}; "
                "list those of the n(z) in observation.bin_labels, or set observation.columns.bin = false"
            )
        return sorted(labels)

    def _check_row_counts(self) -> None:
        counts = self.row_counts
        if counts["missing"] > counts["used"] + counts["masked"]:
            raise SimulatorError(
                f"{counts['missing']:,} of the {counts['rows']:,} rows of {self.name} hold NaN, a negative weight, or "
                f"an ellipticity above {MAX_SHEAR:g}; check the columns "
                f"({format_names(list(self.columns.roles.values()))}), or exclude those rows with observation.cuts"
            )
        if self._mask and counts["masked"]:
            self._mask.require_overlap(counts["masked"] / (counts["masked"] + counts["used"]))
        if not counts["used"]:
            raise SimulatorError(f"no galaxy of {self.name} is selected; check its weights, bins and observation.cuts")


def _are_all_within(values: np.ndarray, low: float, high: float) -> bool:
    """Return False for any NaN too. Most chunks pass, which avoids a test of each row."""
    return bool(low < values.min(initial=high) and values.max(initial=low) < high)
