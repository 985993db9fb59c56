"""Zarr over a storage backend: each read verifies a checksum, and each write leaves a redundant copy."""

import asyncio
import io
import json
import zipfile
from collections.abc import AsyncIterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.abc.store import Store as ZarrStore
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import MemoryStore

from lensloop.storage.backends import StorageBackend
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.layout import ARRAY_NAMES, CHECKSUM, COPIES, FAST, SUMMARY, Labelled, compute_checksum
from lensloop.storage.threads import map_in_threads

_RECORD_CHUNK_BYTES = 2**26
# A chunk that holds only the fill value is still written, so that a missing chunk always means corruption.
_ARRAY_CONFIG: Any = {"write_empty_chunks": True}


def is_intact(key: str, data: bytes | None) -> bool:
    """Return whether `data`, the content of `key` or None, is Zarr metadata or a chunk that ends in its CRC-32C."""
    if not data:
        return False
    if not key.endswith(".json"):
        return len(data) > 4 and google_crc32c.value(data[:-4]) == int.from_bytes(data[-4:], "little")
    try:
        return "node_type" in json.loads(data)
    except ValueError, TypeError:
        return False


def write_with_copy(backend: StorageBackend, key: str, data: bytes) -> None:
    """Write `data` to `key` in `backend`. The redundant copy goes first, so it is never older than the file."""
    backend.write_file(f"{COPIES}/{key}", data)
    backend.write_file(key, data)


class CheckedStore(ZarrStore):
    """A Zarr store over `backend` that raises on a corrupt or missing chunk. `read_only` forbids writes."""

    supports_writes = supports_listing = True
    supports_deletes = False

    def __init__(self, backend: StorageBackend, *, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self.backend = backend
        self.summary_chunks: set[str] = set()
        """The chunks of `summary` and `fast` that must exist. They appear only as their rows finish."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckedStore) and other.backend is self.backend

    def with_read_only(self, read_only: bool = False) -> CheckedStore:
        other = CheckedStore(self.backend, read_only=read_only)
        other.summary_chunks = self.summary_chunks
        return other

    async def get(self, key: str, prototype: BufferPrototype, byte_range: object = None) -> Buffer | None:
        data = await asyncio.to_thread(self.backend.read_file, key)
        is_tile = key.startswith((f"{SUMMARY}/", f"{FAST}/"))
        may_be_absent = key.endswith(".json") or (is_tile and key not in self.summary_chunks)
        if data is None and may_be_absent:
            return None
        if data is None or not is_intact(key, data):
            raise CorruptStoreError(self.backend.location, key)
        return prototype.buffer.from_bytes(data)

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        await asyncio.to_thread(write_with_copy, self.backend, key, value.to_bytes())
        self.summary_chunks.add(key)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.backend.read_file, key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self.backend.list_directory, prefix.rstrip("/")):
            yield name

    def _raise_unsupported(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("a lensloop store has no shards, and nothing in it is deleted")

    delete = get_partial_values = list = list_prefix = _raise_unsupported

    def open_array(self, path: str) -> zarr.Array:
        """Open the array `path`. Handles are not cached: one opened before a resize drops writes past its shape."""
        try:
            return zarr.open_array(self, path=path, zarr_format=3, mode="r" if self.read_only else "r+").with_config(
                _ARRAY_CONFIG
            )
        except FileNotFoundError, KeyError, TypeError, ValueError:
            self.backend.read_file(f"{path}/zarr.json")  # Raises the backend's own error for a timeout.
            raise CorruptStoreError(self.backend.location, f"{path}/zarr.json") from None


class StagingBuffer:
    """Groups and arrays that Zarr encodes in memory, to be written together."""

    def __init__(self) -> None:
        self._buffers: dict[str, Buffer] = {}
        self._store = MemoryStore(self._buffers)

    def create_group(self, path: str, attrs: Mapping[str, Any] | None = None) -> None:
        """Stage the group `path` with the JSON attributes `attrs`."""
        # Zarr would write NaN, which is not JSON, and other readers would refuse the group.
        json.dumps(attrs, allow_nan=False)
        zarr.create_group(self._store, path=path, attributes=dict(attrs or {}))

    def create_array(
        self, path: str, dimensions: tuple[str, ...], shape: tuple[int, ...], chunks: Any, dtype: Any, fill: Any = None
    ) -> zarr.Array:
        """Stage the array `path`, with these `dimensions` (names), `shape`, `chunks`, `dtype` and `fill` value."""
        return zarr.create_array(
            self._store,
            name=path,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            fill_value=fill,
            compressors=(ZstdCodec(level=1), Crc32cCodec()),
            dimension_names=dimensions,
            config=_ARRAY_CONFIG,
        )

    def get_files(self, path: str) -> dict[str, bytes]:
        """Return the staged files under `path` by key, without the parent groups that Zarr creates."""
        return {key: buffer.to_bytes() for key, buffer in self._buffers.items() if key.startswith(f"{path}/")}


def write_record(
    backend: StorageBackend, path: str, arrays: Mapping[str, Labelled], attrs: Mapping[str, Any], *, copy: bool = True
) -> None:
    """Write an immutable group.

    Args:
        backend: The store's files.
        path: The group, such as `rounds/3`.
        arrays: (dimension names, values) by name.
        attrs: JSON attributes.
        copy: Whether to write a redundant copy: one zip archive, to limit the file count.
    """
    buffer = StagingBuffer()
    attrs = {**attrs, ARRAY_NAMES: list(arrays)}
    buffer.create_group(path, attrs | {CHECKSUM: compute_checksum(attrs)})
    for name, (dimensions, given) in arrays.items():
        values = np.asarray(given)
        chunks = "auto" if values.nbytes > _RECORD_CHUNK_BYTES else tuple(max(size, 1) for size in values.shape)
        buffer.create_array(f"{path}/{name}", tuple(dimensions), values.shape, chunks, values.dtype)[...] = values
    content = buffer.get_files(path)
    if copy:
        content[get_record_copy_key(path)] = zip_files(content)
    map_in_threads(lambda item: backend.write_file(*item), content.items())


def get_record_copy_key(path: str) -> str:
    """Return the key of the redundant copy of the record `path`."""
    return f"{COPIES}/{path}.zip"


def zip_files(content: Mapping[str, bytes]) -> bytes:
    """Return a reproducible, uncompressed zip archive of `content`: bytes by file name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for key, data in content.items():
            archive.writestr(zipfile.ZipInfo(key), data)
    return buffer.getvalue()
