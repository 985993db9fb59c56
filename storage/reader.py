"""Read a store. Readers take no lock, and never block the writer."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr

from lensloop.storage.arrays import CheckedStore
from lensloop.storage.backends import StorageBackend, open_backend
from lensloop.storage.errors import CorruptStoreError, StoreError
from lensloop.storage.layout import (
    ARRAY_NAMES,
    CHECKSUM,
    COPIES,
    DRIVER,
    FAST,
    FORMAT,
    MANIFEST,
    SIMULATIONS,
    SUMMARY,
    Labelled,
    Manifest,
    Status,
    compute_checksum,
)
from lensloop.storage.lease import read_heartbeat
from lensloop.storage.outcome import Outcome
from lensloop.storage.summary_tiles import format_chunk_key, group_rows_by_tile, iter_realisations
from lensloop.storage.threads import map_in_threads

if TYPE_CHECKING:
    import xarray

_MAX_UNTHINNED_VALUES = 2**24


def read_manifest(backend: StorageBackend) -> Manifest:
    """Return the manifest in `backend`; raise `StoreError` if it is missing, corrupt or of a later format."""
    manifest = Manifest.decode(backend.read_file(MANIFEST))
    if manifest is None:
        if backend.read_file(f"{COPIES}/{MANIFEST}"):
            raise CorruptStoreError(backend.location, MANIFEST)
        names = backend.list_directory("")
        if names and DRIVER not in names:
            raise StoreError(
                f"{backend.location} is not a lensloop store; expected the directory that `run --store` created"
            )
        raise StoreError(
            f"{backend.location} holds no store; `lensloop run CONFIG --store {backend.location}` makes one"
        )
    if manifest.format > FORMAT:
        raise StoreError(
            f"{backend.location} has format {manifest.format}; expected at most {FORMAT}, so upgrade lensloop"
        )
    return manifest


class Store:
    """The store at `location`, a directory or s3://BUCKET/PATH, as of the manifest that was last read."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._attach_backend(open_backend(location))
        self.refresh()

    def _attach_backend(self, backend: StorageBackend, *, read_only: bool = True) -> None:
        self.backend = backend
        self.location = backend.location
        self._zarr = CheckedStore(backend, read_only=read_only)

    def refresh(self) -> None:
        """Read the latest manifest."""
        self.manifest = read_manifest(self.backend)

    def heartbeat(self) -> dict[str, Any]:
        """Return the last driver's heartbeat, with the key `alive` added."""
        return read_heartbeat(self.backend)

    def state(self, heartbeat: dict[str, Any] | None = None) -> str:
        """Return running, finished, failed or interrupted. A `heartbeat` that was just read saves one read."""
        heartbeat = heartbeat or self.heartbeat()
        if heartbeat["alive"]:
            return "running"
        if heartbeat.get("state") == "finished" and not self.manifest.finished:
            self.refresh()  # The run ended between the two reads.
        return (
            "finished" if self.manifest.finished else "failed" if heartbeat.get("state") == "failed" else "interrupted"
        )

    def column(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the rows from `start` to before `stop` (at most `manifest.rows`) of the array `simulations/name`.

        During a run, read `status` first: the rows that it marks finished are then complete in every other array.
        """
        stop = self.manifest.rows if stop is None else min(stop, self.manifest.rows)
        return np.asarray(self._zarr.open_array(f"{SIMULATIONS}/{name}")[start:stop])

    def summaries(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        max_vectors: int | None = None,
        max_counts: Mapping[int, int] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read the data vectors of a range of rows, padded with NaN to the longest row.

        Args:
            start: The first row.
            stop: The row after the last; None reads to `manifest.rows`.
            max_vectors: Bounds the result where it would exceed 2²⁴ values. The finished rows of each fidelity then
                keep an equal share of this many evenly spaced realisations, and at least one each.
            max_counts: For some rows of the range, how many leading realisations to read; 0 treats a row as unfinished.

        Returns:
            The vectors (simulation, realisation, feature), and each row's number of them: 0 unless it is done.
        """
        return self._read_padded(SUMMARY, start, stop, max_vectors, max_counts)

    def read_fast_values(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        max_vectors: int | None = None,
        max_counts: Mapping[int, int] | None = None,
    ) -> np.ndarray | None:
        """Return the fast parameters of the vectors that `summaries` gives for the same arguments.

        Those are `start`, `stop`, `max_vectors` and `max_counts`. The shape is (simulation, realisation, fast
        parameter). A store with no fast parameter gives None.
        """
        if not self.manifest.fast_parameters:
            return None
        return self._read_padded(FAST, start, stop, max_vectors, max_counts)[0]

    def _read_padded(
        self, path: str, start: int, stop: int | None, max_vectors: int | None, max_counts: Mapping[int, int] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        stored_counts = self._read_realisation_counts(start, stop)
        for row, max_count in (max_counts or {}).items():
            stored_counts[row - start] = min(stored_counts[row - start], max_count)
        positions, counts = np.flatnonzero(stored_counts), stored_counts.copy()
        if not positions.size:
            width = self.manifest.features if path == SUMMARY else len(self.manifest.fast_parameters)
            return np.full((len(counts), 1, width), np.nan), counts
        array = self._open_tiled(path, start + positions, counts[positions])
        feature_count = (array if path == SUMMARY else self._zarr.open_array(SUMMARY)).shape[2]
        if max_vectors and len(counts) * int(counts.max()) * feature_count > _MAX_UNTHINNED_VALUES:
            is_cheap = self.manifest.is_cheap[start + positions]
            for group in (positions[is_cheap], positions[~is_cheap]):
                counts[group] = np.minimum(counts[group], max(1, max_vectors // max(len(group), 1)))
        summary = np.full((len(counts), counts.max(), array.shape[2]), np.nan)
        for index, first, values in self._iter_checked(array, start + positions, stored_counts[positions]):
            position = positions[index]
            if counts[position] == stored_counts[position]:
                summary[position, first : first + len(values)] = values
            else:
                selected = np.arange(counts[position]) * int(stored_counts[position]) // counts[position] - first
                targets = np.flatnonzero((selected >= 0) & (selected < len(values)))
                summary[position, targets] = values[selected[targets]]
        return summary, counts

    def read_row_summaries(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Return the unpadded (realisation, feature) vectors of each of `rows` that is done, by row."""
        return self._read_unpadded(SUMMARY, rows)

    def read_row_results(self, rows: np.ndarray) -> dict[int, Outcome]:
        """Return the vectors and the fast parameters' values of each of `rows` that is done, by row."""
        summaries = self.read_row_summaries(rows)
        fast = self._read_unpadded(FAST, np.array(list(summaries), int)) if self.manifest.fast_parameters else {}
        return {row: Outcome(row, summary, fast=fast.get(row)) for row, summary in summaries.items()}

    def _read_unpadded(self, path: str, rows: np.ndarray) -> dict[int, np.ndarray]:
        counts = self._read_realisation_counts(0, None)
        rows = np.intersect1d(rows, np.flatnonzero(counts)).astype(int)
        if not rows.size:
            return {}
        array = self._open_tiled(path, rows, counts[rows])
        summaries = [np.empty((count, array.shape[2])) for count in counts[rows]]
        for index, first, values in self._iter_checked(array, rows, counts[rows]):
            summaries[index][first : first + len(values)] = values
        return dict(zip(rows.tolist(), summaries, strict=True))

    def _read_realisation_counts(self, start: int, stop: int | None) -> np.ndarray:
        is_done = self.column("status", start, stop) == Status.DONE
        counts = np.where(is_done, self.column("realisations", start, stop), 0)
        if (incomplete := np.flatnonzero(is_done & (counts == 0))).size:
            raise self._make_incomplete_row_error(start + incomplete[0])
        return counts

    def _open_tiled(self, path: str, rows: np.ndarray, counts: np.ndarray) -> zarr.Array:
        """Open the array `path`, and register the chunks that must exist for the finished `rows` with `counts`."""
        array = self._zarr.open_array(path)
        if (incomplete := rows[(counts > array.shape[1]) | (rows >= array.shape[0])]).size:
            raise self._make_incomplete_row_error(incomplete[0])
        tiles = group_rows_by_tile(array.chunks, rows, counts)
        self._zarr.summary_chunks.update(format_chunk_key(array, index) for index in tiles)
        return array

    def _iter_checked(
        self, array: zarr.Array, rows: np.ndarray, counts: np.ndarray
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        for index, first, values in iter_realisations(array, rows, counts):
            if np.isnan(values[:, 0]).any():
                raise self._make_incomplete_row_error(rows[index])
            yield index, first, values

    def _make_incomplete_row_error(self, row: int) -> StoreError:
        return StoreError(
            f"{self.location}: row {row} has status done but no data, as in a copy that was made during a run; "
            f"copy the store again, or run `lensloop resume {self.location}` to repair it"
        )

    def attrs(self, path: str) -> dict[str, Any]:
        """Return the attributes of the record `path`, such as `rounds/3`, in one small read."""
        return self._read_record_attrs(path)[1]

    def record(self, path: str, names: Iterable[str] | None = None) -> tuple[dict[str, Labelled], dict[str, Any]]:
        """Return the arrays (only `names`, if given) and the attributes of the record `path`, exactly as written."""

        def read_array(name: str) -> tuple[str, Labelled]:
            array = self._zarr.open_array(f"{path}/{name}")
            dimensions = tuple(getattr(array.metadata, "dimension_names", None) or ())
            return name, (dimensions, np.asarray(array[...]))

        stored, attrs = self._read_record_attrs(path)
        selected = stored if names is None else [name for name in names if name in stored]
        return dict(map_in_threads(read_array, selected)), attrs

    def dataset(self, path: str = SIMULATIONS) -> xarray.Dataset:
        """Return the group `path` as a lazy dataset that, unlike plain xarray's, raises on a missing chunk."""
        import xarray

        if path == SIMULATIONS:
            counts, names = (
                self._read_realisation_counts(0, None),
                [*self.manifest.column_names, *self.manifest.coordinates],
            )
            for tiled_path in self.manifest.tiled_paths:
                self._open_tiled(tiled_path, np.flatnonzero(counts), counts[counts > 0])
        else:
            names = self._read_record_attrs(path)[0]
        # xarray would silently omit an array whose metadata is missing.
        map_in_threads(self._zarr.open_array, [f"{path}/{name}" for name in names])
        return xarray.open_zarr(self._zarr, group=path, consolidated=False, zarr_format=3, chunks=None)

    def _read_record_attrs(self, path: str) -> tuple[list[str], dict[str, Any]]:
        data = self.backend.read_file(f"{path}/zarr.json")
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            attrs = json.loads(data or b"")["attributes"]
            if attrs.pop(CHECKSUM, None) in (None, compute_checksum(attrs)):
                return attrs.pop(ARRAY_NAMES), attrs
        raise CorruptStoreError(self.location, f"{path}/zarr.json")
