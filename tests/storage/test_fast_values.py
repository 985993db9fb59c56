"""The array `fast`, and the migration that adds the array `digest`."""

import contextlib
import shutil
import tarfile

import numpy as np
import pytest
import xarray

from lensloop.storage import writer as writer_module
from lensloop.storage.layout import FORMAT
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store
from lensloop.storage.writer import Writer
from tests.support import golden_store

VALUES = np.array([[0.1], [0.2]])


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(Writer.create(tmp_path / "run.zarr", ["a", "m"], 3, ({}, {}), ["m"])) as writer:
        writer.add_round({}, {}, 0, np.arange(6.0).reshape(3, 2), np.arange(3))
        writer.commit_results([Outcome(0, np.ones((2, 4)), fast=VALUES), Outcome(1, np.ones((1, 4)))])
    return tmp_path / "run.zarr"


def read_fast_values(path):
    return xarray.open_zarr(path, group="simulations", consolidated=False).fast.sel(fast_parameter="m").values


def test_fast_values_default_to_theta_and_grow_with_row(path):
    with contextlib.closing(Writer.open(path)) as writer:
        stored = writer.read_row_results(np.array([0]))[0]
        writer.extend_results([stored.append_realisations(Outcome(0, np.ones((1, 4)), fast=np.array([[0.3]])))])
    np.testing.assert_equal(read_fast_values(path), [[0.1, 0.2, 0.3], [3, np.nan, np.nan], [np.nan] * 3])
    np.testing.assert_equal(Store(path).read_fast_values()[..., 0], read_fast_values(path))


def test_interrupted_resize_is_completed(path, monkeypatch):
    resize_array = writer_module._resize_array
    with contextlib.closing(Writer.open(path)) as writer, monkeypatch.context() as patch:
        patch.setattr(writer_module, "_resize_array", lambda *arguments: resize_array(*arguments) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            writer.commit_results([Outcome(2, np.ones((3, 4)))])
    Writer.open(path).close()
    assert read_fast_values(path).shape == (3, 3)


def test_lost_fast_values_are_restored_or_simulated_again(path):
    shutil.rmtree(path / "simulations/fast/c")
    Writer.open(path).close()
    np.testing.assert_equal(read_fast_values(path)[0], VALUES[:, 0])
    for root in (path, path / "driver/copies"):
        shutil.rmtree(root / "simulations/fast/c")
    Writer.open(path).close()
    assert not Store(path).column("status").any()


@pytest.mark.parametrize("name", ["1", "1-built-in"])
def test_interrupted_migration_of_format_1_loses_nothing(name, tmp_path, monkeypatch):
    with tarfile.open(golden_store.DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path)
    path = tmp_path / "run.zarr"
    expected = Store(path).dataset().load()
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "update_manifest", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            Writer.open(path)
    assert Store(path).manifest.format == 1
    Writer.open(path).close()
    migrated = Store(path).dataset().load()
    assert Store(path).manifest.format == FORMAT and not migrated.digest.any()
    xarray.testing.assert_identical(migrated.drop_vars("digest"), expected)
