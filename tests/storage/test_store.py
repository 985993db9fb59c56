"""The store's format, and its recovery from corruption and crashes."""

import contextlib
import dataclasses
import itertools
import shutil
import warnings

import numpy as np
import pytest
import xarray

from lensloop.storage.backends.local import LocalBackend
from lensloop.storage.errors import CorruptStoreError, StoreError
from lensloop.storage.layout import COLUMN_ROWS, COPIES
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store
from lensloop.storage.writer import Writer
from tests.support import cases

ARRAYS = {
    "weights": (("member", "weight"), np.arange(6, dtype=np.float32).reshape(2, 3)),
    "zeros": (("weight",), np.zeros(3, np.int16)),
    "empty": (("none", "weight"), np.zeros((0, 3), bool)),
    "scalar": ((), np.array(2.5)),
}
ATTRS = {"posterior": {"σ": {"mean": 0.1}}, "trials": [None]}


def populate_store(writer):
    writer.add_round(ARRAYS, ATTRS, 0, np.arange(80.0).reshape(40, 2), np.arange(40))
    writer.commit_results([Outcome(row, np.full((1, 3), row / 3), 1, 1.0, 2.0, "host:1") for row in range(1, 36)])
    writer.commit_results([Outcome(0, None, 3, message="boom", output="σ\n"), Outcome(38, np.ones((2, 3)))])


@pytest.fixture(scope="module")
def original_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "run.zarr"
    with contextlib.closing(Writer.create(path, ["a", "b"], 50, (ARRAYS, ATTRS))) as writer:
        populate_store(writer)
    return path


@pytest.fixture
def path(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "copy.zarr")


def read_all_groups(path):
    store = Store(path)
    return store.dataset().load(), store.summaries(), store.record("rounds/0"), store.record("configs/0")


def assert_stores_equal(path, original_store):
    actual, expected = read_all_groups(path), read_all_groups(original_store)
    xarray.testing.assert_identical(actual[0], expected[0])
    np.testing.assert_equal(actual[1:], expected[1:])


def test_plain_xarray_opens_every_group_without_warnings(path):
    with warnings.catch_warnings(action="error"):
        rows = xarray.open_zarr(path, group="simulations", consolidated=False).load()
        assert "/rounds/0" in xarray.open_datatree(path, engine="zarr", consolidated=False).groups
    assert rows.summary.dims == ("simulation", "realisation", "feature")
    assert rows.theta.sel(parameter="b").values[:3].tolist() == [1, 3, 5]
    assert rows.status.values.tolist() == [2, *[1] * 35, 0, 0, 1, *[0] * 11]
    assert rows.summary.values[5, 0].tolist() == [5 / 3] * 3
    assert (rows.message.values[0], rows.output.values[0], rows.attempts.values[0]) == ("boom", "σ\n", 3)


def test_ragged_rows_are_padded_with_nan(path):
    summary, realisations = Store(path).summaries(35, 39)
    assert realisations.tolist() == [1, 0, 0, 2]
    assert np.isfinite(summary[..., 0]).tolist() == [[True, False], [False, False], [False, False], [True, True]]


def test_record_round_trips(path):
    arrays, attrs = Store(path).record("rounds/0")
    assert attrs == ATTRS
    np.testing.assert_equal(arrays, ARRAYS)
    assert [values.dtype for _, values in arrays.values()] == [values.dtype for _, values in ARRAYS.values()]


def test_resize_across_chunks_preserves_rows(path, original_store):
    count = COLUMN_ROWS + 5
    with contextlib.closing(Writer.open(path)) as writer:
        writer.add_import(np.ones((count, 2)), np.arange(count), [Outcome(0, np.ones((1, 3)))] * count, {})
    store = Store(path)
    assert store.column("status", 40).tolist() == [1] * count
    assert (store.column("origin", 40) == 2).all()
    np.testing.assert_equal(store.summaries(0, 40), Store(original_store).summaries())


CHUNKS = ["simulations/summary/c/1/0/0", "simulations/status/c/0", "simulations/theta/c/0/0", "rounds/0/zeros/c/0"]
METADATA = ["zarr.json", "simulations/seed/zarr.json", "rounds/0/zarr.json", "configs/0/weights/zarr.json"]


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[0 if file.suffix == ".json" else len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("corrupt_file", [flip_bit, lambda file: file.unlink()], ids=["flipped", "missing"])
@pytest.mark.parametrize("key", CHUNKS + METADATA)
def test_corrupt_file_is_reported_and_restored(path, original_store, key, corrupt_file):
    corrupt_file(path / key)
    with pytest.raises(CorruptStoreError, match=f"{key} is damaged or missing; `lensloop resume"):
        read_all_groups(path)
    with contextlib.closing(Writer.open(path)) as writer:
        assert key in writer.repairs[0]
    assert_stores_equal(path, original_store)


@pytest.mark.parametrize(
    ("key", "old", "new"), [("zarr.json", '"rows": 40', '"rows": 30'), ("rounds/0/zarr.json", "0.1", "0.3")]
)
def test_modified_attribute_fails_checksum(path, original_store, key, old, new):
    cases.replace_text(path / key, old, new)
    with pytest.raises(CorruptStoreError, match=key):
        read_all_groups(path)
    Writer.open(path).close()
    assert_stores_equal(path, original_store)


def test_rows_are_reset_when_both_chunk_copies_are_corrupt(path):
    for directory in (path, path / COPIES):
        flip_bit(directory / CHUNKS[0])
    with contextlib.closing(Writer.open(path)) as writer:
        assert writer.column("status")[30:].tolist() == [1, 1] + [0] * 8
        assert writer.column("seed").tolist() == list(range(40))
        writer.commit_results([Outcome(33, np.ones((1, 3)))])
    assert Store(path).summaries(31, 34)[1].tolist() == [1, 0, 1]


def test_commit_to_deleted_chunk_raises(path, original_store):
    with contextlib.closing(Writer.open(path)) as writer:
        (path / CHUNKS[0]).unlink()
        with pytest.raises(CorruptStoreError):
            writer.commit_results([Outcome(36, np.ones((1, 3)))])
    Writer.open(path).close()
    assert_stores_equal(path, original_store)


class SimulatedCrash(BaseException):
    pass


@pytest.mark.parametrize("write_count", range(0, 125, 9))
def test_interrupted_import_is_atomic(path, original_store, monkeypatch, write_count):
    counter, write_file = itertools.count(), LocalBackend.write_file

    def write_until_crash(self, key, data):
        if next(counter) >= write_count:
            raise SimulatedCrash
        write_file(self, key, data)

    with (
        contextlib.closing(Writer.open(path)) as writer,
        monkeypatch.context() as patch,
        contextlib.suppress(SimulatedCrash),
    ):
        writer.lease._released.set()
        patch.setattr(LocalBackend, "write_file", write_until_crash)
        writer.add_import(np.ones((30, 2)), np.arange(30), [Outcome(0, np.ones((3, 3)))] * 30, {})
    Writer.open(path).close()
    rows = xarray.open_zarr(path, group="simulations", consolidated=False).load()
    added = 30 * len(Store(path).manifest.imports)
    assert np.count_nonzero(rows.status) == 37 + added
    assert (rows.summary[40 : 40 + added] == 1).all()
    np.testing.assert_equal(Store(path).summaries(0, 40)[0][:, :2], Store(original_store).summaries()[0])


def test_occupied_or_foreign_location_is_rejected(path, tmp_path):
    with pytest.raises(StoreError, match="lensloop resume"):
        Writer.create(path, ["a"], 1, ({}, {}))
    with pytest.raises(StoreError, match="is not a lensloop store"):
        Writer.create(tmp_path, ["a"], 1, ({}, {}))
    with pytest.raises(StoreError, match="is not a lensloop store"):
        Writer.open(tmp_path)
    with pytest.raises(StoreError, match="holds no store"):
        Writer.open(tmp_path / "none")
    assert [entry.name for entry in tmp_path.iterdir()] == [path.name]


def test_dependencies_round_trip_outside_the_format_1_keys(path):
    dependencies = {"simulator": {"nbody": "0f3a"}}
    with contextlib.closing(Writer.open(path)) as writer:
        writer.update_manifest(dependencies=dependencies)
    assert Store(path).manifest.dependencies == dependencies
    assert "dependencies" not in xarray.open_zarr(path, consolidated=False).attrs["lensloop"]
    cases.replace_text(path / "zarr.json", "0f3a", "1f3a")
    with pytest.raises(CorruptStoreError, match=r"zarr\.json"):
        Store(path)


def test_later_format_is_rejected(path):
    (path / "zarr.json").write_bytes(dataclasses.replace(Store(path).manifest, format=3).encode())
    with pytest.raises(StoreError, match="upgrade lensloop"):
        Store(path)


def restore_stale_files(path, snapshot, prefix):
    """Give `path` the files of `snapshot` under `prefix`, as a copy made during a run would have them."""
    for root in ("", COPIES):
        shutil.rmtree(path / root / prefix)
        shutil.copytree(snapshot / root / prefix, path / root / prefix)


@pytest.mark.parametrize("name", ["realisations", "summary"])
def test_finished_row_without_data_is_reported_and_rerun(path, original_store, name):
    with contextlib.closing(Writer.open(path)) as writer:
        writer.commit_results([Outcome(36, np.ones((1, 3))), Outcome(37, np.ones((3, 3)))])
        writer.update_manifest(finished="budget")
    restore_stale_files(path, original_store, f"simulations/{name}")
    with pytest.raises(StoreError, match=r"row 3[67] has status done but no data"):
        Store(path).summaries()
    with contextlib.closing(Writer.open(path)) as writer:
        assert "2 simulations will run again" in writer.repairs[0]
        assert writer.column("status")[35:].tolist() == [1, 0, 0, 1, 0]
        assert writer.manifest.finished is None
        writer.commit_results([Outcome(36, np.full((1, 3), 7.0))])
    assert Store(path).read_row_summaries(np.array([36, 37]))[36].tolist() == [[7, 7, 7]]


@pytest.mark.parametrize("name", ["theta", "seed", "round"])
def test_counted_row_without_point_is_rejected(path, original_store, name):
    with contextlib.closing(Writer.open(path)) as writer:
        writer.add_round({}, {}, 0, np.ones((2, 2)), np.arange(2))
    restore_stale_files(path, original_store, f"simulations/{name}")
    with pytest.raises(StoreError, match=r"row 40 has no point.*copy the store again"):
        Writer.open(path)


def test_missing_last_round_is_rejected(path):
    shutil.rmtree(path / "rounds/0")
    (path / COPIES / "rounds/0.zip").unlink()
    with pytest.raises(CorruptStoreError, match=r"rounds/0.*copy it again"):
        Writer.open(path)


def test_summary_metadata_older_than_first_result_is_recovered(tmp_path):
    path = tmp_path / "run.zarr"
    with contextlib.closing(Writer.create(path, ["a"], 4, ({}, {}))) as writer:
        writer.add_round({}, {}, 0, np.ones((4, 1)), np.arange(4))
        stale_metadata = (path / "simulations/summary/zarr.json").read_bytes()
        writer.commit_results([Outcome(0, np.ones((2, 3)))])
    (path / "simulations/summary/zarr.json").write_bytes(stale_metadata)
    with contextlib.closing(Writer.open(path)) as writer:
        assert not writer.column("status").any()
        writer.commit_results([Outcome(1, np.ones((1, 3)))])
    assert Store(path).summaries()[1].tolist() == [0, 1, 0, 0]


def test_shorter_result_leaves_no_stale_realisations(path):
    with contextlib.closing(Writer.open(path)) as writer:
        writer.reset_rows(np.array([38]))
        writer.commit_results([Outcome(38, np.zeros((1, 3)))])
    np.testing.assert_array_equal(Store(path).dataset().summary[38], [[0] * 3, [np.nan] * 3])
