"""Write a store. Data are written before the status or manifest that commits them, so it is crash-consistent."""

import contextlib
import dataclasses
import operator
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import zarr
import zarr.core.sync

from lensloop.storage.arrays import StagingBuffer, write_record, write_with_copy
from lensloop.storage.backends import StorageBackend, open_backend
from lensloop.storage.backends.local import LocalBackend
from lensloop.storage.errors import CorruptStoreError, StoreError
from lensloop.storage.layout import (
    COLUMN_ROWS,
    COLUMNS,
    COPIES,
    DRIVER,
    FAST,
    FORMAT,
    MANIFEST,
    SIMULATIONS,
    SUMMARY,
    Labelled,
    Manifest,
    Origin,
    Status,
)
from lensloop.storage.lease import Lease
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store, read_manifest
from lensloop.storage.repair import StoreRepair
from lensloop.storage.summary_tiles import (
    choose_chunk_shape,
    format_chunk_key,
    group_rows_by_tile,
    iter_realisations,
    write_realisations,
)
from lensloop.storage.threads import map_in_threads

_LAST_DIMENSIONS = {SUMMARY: "feature", FAST: "fast_parameter"}
_OUTCOME_COLUMNS = ("attempts", "started", "finished", "worker", "message", "output", "digest")


def has_store(location: str | os.PathLike[str]) -> bool:
    """Return whether `location` has a store, even a corrupt one."""
    backend = open_backend(location)
    return bool(backend.read_file(f"{COPIES}/{MANIFEST}") or Manifest.decode(backend.read_file(MANIFEST)))


def require_empty_location(location: str | os.PathLike[str]) -> None:
    """Raise unless `location` is absent, empty, or left by an interrupted creation of a store."""
    backend = open_backend(location)
    if has_store(location):
        raise StoreError(
            f"{backend.location} holds a run already, and is never overwritten; "
            f"go on with `lensloop resume {backend.location}`, or name another store"
        )
    names = backend.list_directory("")
    if (names and DRIVER not in names) or (isinstance(backend, LocalBackend) and backend.root.is_file()):
        raise StoreError(f"{backend.location} exists and is not a lensloop store; name a new or empty directory")


def require_writable_location(location: str | os.PathLike[str]) -> None:
    """Raise if the directory `location` cannot be created. Nothing is written."""
    if isinstance(backend := open_backend(location), LocalBackend):
        nearest = next(path for path in (backend.root, *backend.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise StoreError(f"{backend.location}: cannot write in {nearest}; name a writable directory")


class Writer(Store):
    """A store whose lease is held, from `create` or `open` until `close`."""

    def __init__(self, backend: StorageBackend) -> None:
        self._attach_backend(backend, read_only=False)
        self.lease = Lease(backend)
        self.columns: dict[str, np.ndarray] = {}
        """Every array of `COLUMNS`, as committed."""
        self.repairs: list[str] = []
        """A message for each repair that `open` made."""

    @classmethod
    def create(
        cls,
        location: str | os.PathLike[str],
        parameters: Sequence[str],
        capacity: int,
        config: tuple[Mapping[str, Labelled], Mapping[str, Any]],
        fast_parameters: Sequence[str] = (),
    ) -> Self:
        """Create a store, and return its writer.

        Args:
            location: A new or empty directory, or s3://BUCKET/PATH.
            parameters: The names of the columns of `theta`.
            capacity: The initial length of the dimension `simulation`.
            config: The arrays and attributes of the record `configs/0`.
            fast_parameters: Those of `parameters` that have a value for each realisation.
        """
        require_empty_location(location)
        backend = open_backend(location, long_retries=True)
        # A new directory is built under a temporary name, so that a store which exists can always be resumed.
        target = backend.root if isinstance(backend, LocalBackend) and not backend.root.exists() else None
        if isinstance(backend, LocalBackend) and target:
            backend.root = target.with_name(f".{target.name}.creating")
        writer = cls(backend)
        with writer.close_on_error():
            require_empty_location(location)
            if not target:
                writer.lease.start_heartbeat()
            writer.manifest = Manifest(list(parameters), time.time(), fast_parameters=list(fast_parameters))
            writer._create_arrays(capacity)
            writer.add_config(*config, capacity=capacity)
            if isinstance(backend, LocalBackend) and target:
                backend.rename_root(target)
                writer.lease.start_heartbeat()
        return writer

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        """Acquire the lease of the store at `location`, verify and repair the store, and return its writer."""
        with contextlib.suppress(CorruptStoreError):
            read_manifest(open_backend(location))
        writer = cls(open_backend(location, long_retries=True))
        with writer.close_on_error():
            writer.lease.start_heartbeat()
            writer._recover_store()
        return writer

    def close(self, state: str = "interrupted", message: str = "") -> None:
        """Release the lease, and record the run's `state` and failure `message` in the heartbeat."""
        self.lease.release(state, message)

    def update_manifest(self, **changes: Any) -> None:
        """Commit `changes`, given by field name, to the manifest."""
        manifest = dataclasses.replace(self.manifest, **changes)
        write_with_copy(self.backend, MANIFEST, manifest.encode())
        self.manifest = manifest

    def add_config(self, arrays: Mapping[str, Labelled], attrs: Mapping[str, Any], **changes: Any) -> None:
        """Append the config record of `arrays` and `attrs`, in one commit with `changes` to the manifest."""
        write_record(self.backend, f"configs/{self.manifest.configs}", arrays, attrs)
        self.update_manifest(configs=self.manifest.configs + 1, **changes)

    def add_round(
        self,
        arrays: Mapping[str, Labelled],
        attrs: Mapping[str, Any],
        uses: int,
        theta: np.ndarray,
        seeds: np.ndarray,
        cheap: int = 0,
        skipped: Sequence[int] = (),
        **changes: Any,
    ) -> None:
        """Store a round, and assign rows to the points that it proposes.

        Args:
            arrays: The round's (dimension names, values), by name.
            attrs: Its JSON attributes.
            uses: It was trained on this many leading rows.
            theta: The proposed points, (proposal, parameter).
            seeds: (proposal,).
            cheap: This many leading proposals are for the cheap simulator.
            skipped: The rows below `uses` that it did not wait for.
            **changes: Fields of the manifest to change in the same commit.
        """
        manifest, index = self.manifest, len(self.manifest.rounds)
        write_record(self.backend, f"rounds/{index}", arrays, attrs)
        self._assign_points(theta, seed=seeds, round=index, origin=Origin.RUN, fidelity=np.arange(len(theta)) < cheap)
        entry: dict[str, Any] = {"uses": uses, "start": manifest.rows, "size": len(theta), "cheap": cheap}
        entry |= {"config": manifest.configs - 1} | ({"skipped": list(skipped)} if skipped else {})
        self.update_manifest(rows=manifest.rows + len(theta), rounds=[*manifest.rounds, entry], **changes)

    def add_import(
        self, theta: np.ndarray, seeds: np.ndarray, outcomes: Sequence[Outcome], note: Mapping[str, Any], **changes: Any
    ) -> None:
        """Append finished simulations atomically.

        Args:
            theta: (simulation, parameter).
            seeds: (simulation,).
            outcomes: The results in the order of `theta`. Their `row` is ignored.
            note: Extra keys of the entry in `manifest.imports`.
            **changes: Fields of the manifest to change in the same commit.
        """
        start = self.manifest.rows
        self._assign_points(theta, seed=seeds, round=-1, origin=Origin.IMPORTED)
        self.commit_results([dataclasses.replace(outcome, row=start + i) for i, outcome in enumerate(outcomes)])
        entry = {"start": start, "size": len(theta), "config": self.manifest.configs - 1, **note}
        self.update_manifest(rows=start + len(theta), imports=[*self.manifest.imports, entry], **changes)

    def commit_results(self, outcomes: Sequence[Outcome], origin: Origin | None = None) -> None:
        """Store `outcomes` durably and mark their rows finished. `origin`, if given, replaces that of the rows."""
        if not outcomes:
            return
        rows = np.array([outcome.row for outcome in outcomes])
        realisations = np.array([0 if outcome.summary is None else len(outcome.summary) for outcome in outcomes])
        for outcome in outcomes:
            if outcome.maps and outcome.summary is not None:
                write_record(self.backend, f"maps/{outcome.row}", _label_dimensions(outcome.maps), {}, copy=False)
        values: dict[str, Any] = {name: [getattr(outcome, name) for outcome in outcomes] for name in _OUTCOME_COLUMNS}
        values |= {"realisations": realisations} | ({} if origin is None else {"origin": origin})
        map_in_threads(
            operator.call, [partial(self._write_realisations, outcomes), partial(self._write_columns, rows, **values)]
        )
        self._write_columns(rows, status=np.where(realisations, Status.DONE, Status.FAILED))

    def extend_results(self, outcomes: Sequence[Outcome]) -> None:
        """Store `outcomes` of finished rows. Each holds its row's stored realisations, followed by further ones."""
        self._write_realisations(outcomes)
        counts = [len(np.asarray(outcome.summary)) for outcome in outcomes]
        self._write_columns(np.array([outcome.row for outcome in outcomes], int), realisations=counts)

    def hold_result(self, outcome: Outcome) -> None:
        """Store `outcome` in `held/`, until it is known whether it or the observation has the wrong length."""
        arrays = _label_dimensions(outcome.maps or {}, "map_") | _label_dimensions(
            {name: values for name in ("summary", "fast") if (values := getattr(outcome, name)) is not None}
        )
        write_record(self.backend, f"held/{outcome.row}", arrays, {n: getattr(outcome, n) for n in _OUTCOME_COLUMNS})
        self.update_manifest(held=[*self.manifest.held, outcome.row])

    def read_held_results(self) -> list[Outcome]:
        """Return the results in `held/` that the manifest lists."""
        outcomes = []
        for row in self.manifest.held:
            arrays, attrs = self.record(f"held/{row}")
            summary, fast = arrays.pop("summary")[1], arrays.pop("fast")[1] if "fast" in arrays else None
            maps = {name.removeprefix("map_"): values for name, (_, values) in arrays.items()}
            outcomes.append(Outcome(row, summary, maps=maps, fast=fast, **attrs))
        return outcomes

    def reset_rows(self, rows: np.ndarray) -> None:
        """Make the indices `rows` pending again. They keep their points and seeds."""
        self._write_columns(rows, status=Status.PENDING)
        self._write_columns(rows, **{name: COLUMNS[name][1] for name in ("realisations", *_OUTCOME_COLUMNS)})

    def reserve_rows(self, capacity: int) -> None:
        """Resize every array to at least `capacity` rows."""
        old_capacity = len(self.columns["status"])
        if capacity <= old_capacity:
            return
        for name in COLUMNS:
            self.columns[name] = np.concatenate(
                [self.columns[name], self._make_fill_values(name, capacity - old_capacity)]
            )
        # The chunks go first, to shorten the interval in which the arrays differ in length.
        buffer = StagingBuffer()
        for name in COLUMNS:
            first = old_capacity // COLUMN_ROWS * COLUMN_ROWS
            self._stage_column(buffer, name)[first:] = self.columns[name][first:]
        self._write_chunks(buffer)
        self._resize_arrays(capacity)
        self.update_manifest(capacity=capacity)

    @contextlib.contextmanager
    def close_on_error(self) -> Iterator[None]:
        """Close the writer if the `with` block raises."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _make_fill_values(self, name: str, rows: int) -> np.ndarray:
        dtype, fill = COLUMNS[name]
        shape = (rows, len(self.manifest.parameters)) if name == "theta" else (rows,)
        return np.full(shape, fill, np.dtypes.StringDType() if dtype is str else dtype)

    def _stage_column(self, buffer: StagingBuffer, name: str) -> zarr.Array:
        shape = self.columns[name].shape
        dimensions = ("simulation", "parameter")[: len(shape)]
        return buffer.create_array(
            f"{SIMULATIONS}/{name}", dimensions, shape, (COLUMN_ROWS, *shape[1:]), *COLUMNS[name]
        )

    def _create_arrays(self, capacity: int) -> None:
        buffer = StagingBuffer()
        buffer.create_group(SIMULATIONS)
        for name in COLUMNS:
            self.columns[name] = self._make_fill_values(name, capacity)
            self._stage_column(buffer, name)[...] = self.columns[name]
        for dimension, names in self.manifest.coordinates.items():
            shape = (len(names),)
            buffer.create_array(f"{SIMULATIONS}/{dimension}", (dimension,), shape, shape, str)[...] = names
        self._stage_tiled_arrays(buffer, (capacity, 0, 0), (1, 1))
        map_in_threads(lambda item: write_with_copy(self.backend, *item), buffer.get_files(SIMULATIONS).items())
        self._write_static_nodes()

    def _stage_tiled_arrays(self, buffer: StagingBuffer, shape: tuple[int, int, int], tile: Sequence[int]) -> None:
        """Stage `summary` with `shape`, and `fast`. `tile` is the size of a chunk in the first two dimensions."""
        for path in self.manifest.tiled_paths:
            width = shape[2] if path == SUMMARY else len(self.manifest.fast_parameters)
            dimensions = ("simulation", "realisation", _LAST_DIMENSIONS[path])
            buffer.create_array(path, dimensions, (*shape[:2], width), (*tile, max(width, 1)), np.float64, np.nan)

    def _migrate_format(self) -> None:
        """Add the columns that the store's format lacks. The manifest goes last, so an interruption is harmless."""
        if self.manifest.format == FORMAT:
            return
        buffer = StagingBuffer()
        for name in COLUMNS.keys() - self.manifest.column_names:
            self.columns[name] = self._make_fill_values(name, self.manifest.capacity)
            self._stage_column(buffer, name)[...] = self.columns[name]
            for key, data in buffer.get_files(f"{SIMULATIONS}/{name}").items():
                write_with_copy(self.backend, key, data)
        self.update_manifest(format=FORMAT)

    def _write_static_nodes(self) -> None:
        """Write the parent groups of the records, and the empty array `driver`, unless they are intact."""
        buffer, groups = StagingBuffer(), ("configs", "rounds", "maps", "held")
        buffer.create_array(DRIVER, ("nothing",), (0,), (1,), np.int8)
        for path in groups:
            buffer.create_group(path)
        content = [item for path in (DRIVER, *groups) for item in buffer.get_files(path).items()]
        map_in_threads(
            lambda item: self.backend.write_file(*item),
            [item for item in content if self.backend.read_file(item[0]) != item[1]],
        )

    def _recover_store(self) -> None:
        repair = StoreRepair(self.backend)
        repair.restore_manifest()
        self.refresh()
        repair.restore_metadata(self.manifest)
        self._migrate_format()
        self._write_static_nodes()
        capacity = self.manifest.capacity
        self._resize_arrays(capacity)
        arrays = map_in_threads(
            lambda name: np.asarray(self._zarr.open_array(f"{SIMULATIONS}/{name}")[:capacity]), COLUMNS
        )
        self.columns = dict(zip(COLUMNS, arrays, strict=True))
        self._require_assigned_rows()
        # An interrupted import leaves rows that the manifest does not count.
        unused = np.arange(self.manifest.rows, capacity)
        self._write_columns(unused, status=Status.PENDING)
        self._write_columns(unused, **{name: fill for name, (_, fill) in COLUMNS.items()})
        self.reset_rows(np.flatnonzero(self.columns["status"] == Status.PENDING))  # A commit may be half written.

        tiled_arrays = [self._zarr.open_array(path) for path in self.manifest.tiled_paths]
        for array in tiled_arrays:
            self._recover_results(repair, array)
        self._open_deepened_arrays(max(array.shape[1] for array in tiled_arrays))  # A commit may resize only one.
        self.repairs[:0] = [f"{key} was damaged or missing, and is restored from its copy" for key in repair.restored]

    def _require_assigned_rows(self) -> None:
        """Refuse a store whose manifest counts rows that the columns lack."""
        manifest = self.manifest
        expected_round = np.full(manifest.rows, -1)
        for index, entry in enumerate(manifest.rounds):
            expected_round[entry["start"] : entry["start"] + entry["size"]] = index
        columns = {name: values[: manifest.rows] for name, values in self.columns.items()}
        is_stale = (
            np.isnan(columns["theta"]).any(axis=1)
            | (columns["round"] != expected_round)
            | (columns["fidelity"] != manifest.is_cheap)
            | np.where(expected_round < 0, columns["origin"] != Origin.IMPORTED, columns["seed"] < 0)
        )
        if is_stale.any():
            raise StoreError(
                f"{self.location}: the manifest counts {manifest.rows} rows, but row {is_stale.argmax()} has no point "
                "or seed, as in a copy that was made during a run; copy the store again (rsync can update this copy)"
            )

    def _recover_results(self, repair: StoreRepair, array: zarr.Array) -> None:
        """Restore the chunks of the tiled `array`, and discard the status of each finished row that has no data.

        A copy of a running store takes its files at different times, so `status` may be newer than the data.
        """
        status, counts, origin = (self.columns[n][: self.manifest.rows] for n in ("status", "realisations", "origin"))
        is_done = status == Status.DONE
        is_incomplete = is_done & ((counts == 0) | (counts > array.shape[1]))
        is_incomplete |= (status == Status.PENDING) & (origin == Origin.IMPORTED)
        rows = np.flatnonzero(is_done & ~is_incomplete)
        feature_count = array.shape[2] if rows.size or self.manifest.features else 0
        if array.path == SUMMARY and feature_count != self.manifest.features:
            self.update_manifest(features=feature_count)
        tiles = group_rows_by_tile(array.chunks, rows, counts[rows])
        keys = {format_chunk_key(array, index): index for index in tiles}
        for key in repair.restore_files(keys):
            lost_rows = rows[tiles[keys[key]]]
            self._discard_results(lost_rows, f"{key} and its copy are both damaged or missing")
            array.blocks[keys[key]] = np.nan
            is_done[lost_rows] = False
        self._zarr.summary_chunks.update(keys)
        rows = rows[is_done[rows]]
        for index, _, values in iter_realisations(array, rows, counts[rows]):
            is_incomplete[rows[index]] |= np.isnan(values[:, 0]).any()
        if is_incomplete.any():
            cause = "finished rows have no data, as in a copy that was made during a run"
            self._discard_results(np.flatnonzero(is_incomplete), cause)

    def _discard_results(self, rows: np.ndarray, cause: str) -> None:
        """Make `rows` pending, or failed if they were imported, and report the `cause` in `repairs`."""
        is_imported = self.columns["origin"][rows] == Origin.IMPORTED
        self.update_manifest(finished=None)
        self.reset_rows(rows[~is_imported])
        self.commit_results(
            [Outcome(row, None, message="its data were lost; import it again") for row in rows[is_imported]]
        )
        self.repairs.append(
            f"{cause}: {np.sum(~is_imported)} simulations will run again, "
            f"and {is_imported.sum()} must be imported again"
        )

    def _resize_arrays(self, capacity: int) -> None:
        def resize_path(path: str) -> None:
            array = self._zarr.open_array(path)
            if array.shape[0] != capacity:
                _resize_array(array, (capacity, *array.shape[1:]))

        map_in_threads(resize_path, [*self.manifest.tiled_paths, *(f"{SIMULATIONS}/{name}" for name in COLUMNS)])

    def _assign_points(self, theta: np.ndarray, **values: Any) -> None:
        self.reserve_rows(self.manifest.rows + len(theta))
        self._write_columns(self.manifest.rows + np.arange(len(theta)), theta=theta, **values)

    def _write_columns(self, rows: np.ndarray, **values: Any) -> None:
        """Set `rows` of each column in `values`, and write the chunks that changed."""
        buffer, changed = StagingBuffer(), {}
        for name, value in values.items():
            old = self.columns[name][rows]
            new = np.broadcast_to(np.asarray(value, old.dtype), old.shape)
            is_changed = (old != new) & ((old == old) | (new == new))  # NaN differs from itself.
            if is_changed.any():
                changed[name] = column = self.columns[name].copy()
                column[rows] = new
                array = self._stage_column(buffer, name)
                for block in np.unique(rows[is_changed.reshape(len(rows), -1).any(axis=1)] // COLUMN_ROWS):
                    array.blocks[int(block)] = column[block * COLUMN_ROWS : (block + 1) * COLUMN_ROWS]
        self._write_chunks(buffer)
        self.columns |= changed

    def _write_chunks(self, buffer: StagingBuffer) -> None:
        chunks = [item for item in buffer.get_files(SIMULATIONS).items() if not item[0].endswith(".json")]
        map_in_threads(lambda item: write_with_copy(self.backend, *item), chunks)

    def _write_realisations(self, outcomes: Sequence[Outcome]) -> None:
        """Write the vectors of the successful `outcomes`, and their fast parameters' values."""
        summaries = {outcome.row: outcome.summary for outcome in outcomes if outcome.summary is not None}
        if not summaries:
            return
        depth, features = max(summary.shape for summary in summaries.values())
        capacity = self.manifest.capacity
        if not self.manifest.features:
            chunks = choose_chunk_shape(
                capacity, features, np.array([len(summaries[row]) for row in sorted(summaries)])
            )
            buffer = StagingBuffer()
            self._stage_tiled_arrays(buffer, (capacity, depth, features), chunks[:2])
            for path in self.manifest.tiled_paths:
                write_with_copy(self.backend, f"{path}/zarr.json", buffer.get_files(path)[f"{path}/zarr.json"])
            self.update_manifest(features=features)
        arrays = self._open_deepened_arrays(depth)
        write_realisations(self._zarr, arrays[SUMMARY], summaries)
        if FAST in arrays:
            values = {outcome.row: self._get_fast_values(outcome) for outcome in outcomes if outcome.row in summaries}
            write_realisations(self._zarr, arrays[FAST], values)

    def _get_fast_values(self, outcome: Outcome) -> np.ndarray:
        if outcome.fast is not None:
            return outcome.fast
        columns = [self.manifest.parameters.index(name) for name in self.manifest.fast_parameters]
        return np.tile(self.columns["theta"][outcome.row, columns], (len(np.asarray(outcome.summary)), 1))

    def _open_deepened_arrays(self, depth: int) -> dict[str, zarr.Array]:
        """Return the tiled arrays by path, resized to at least `depth` realisations."""
        arrays = {path: self._zarr.open_array(path) for path in self.manifest.tiled_paths}
        for array in arrays.values():
            if depth > array.shape[1]:
                _resize_array(array, (array.shape[0], depth, array.shape[2]))
        return arrays


@contextlib.contextmanager
def borrow_writer(store: Store) -> Iterator[Writer]:
    """Hold the lease of `store` during a `with` block, and leave its run's recorded state as it was."""
    state, message = store.state(), store.heartbeat().get("message", "")
    writer = Writer.open(store.location)
    try:
        yield writer
    finally:
        writer.close(state, message)


def _resize_array(array: zarr.Array, shape: tuple[int, ...]) -> None:
    zarr.core.sync.sync(array.async_array.resize(shape, delete_outside_chunks=False))


def _label_dimensions(arrays: Mapping[str, np.ndarray], prefix: str = "") -> dict[str, Labelled]:
    return {prefix + name: (tuple(f"{name}_{axis}" for axis in range(a.ndim)), a) for name, a in arrays.items()}
