"""A store's files, in a directory or an S3 bucket: atomic, durable writes that only the lease holder can make."""

import os
from pathlib import Path
from typing import Protocol

from lensloop.storage.backends.local import LocalBackend
from lensloop.storage.backends.retries import RetryPolicy
from lensloop.storage.backends.s3 import S3Backend
from lensloop.storage.errors import StoreError


class StorageBackend(Protocol):
    """StorageBackend addressed by keys: paths relative to the store's root."""

    location: str
    retry_policy: RetryPolicy
    """Decides for how long a failed read or write is retried."""

    def read_file(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""

    def list_directory(self, prefix: str) -> list[str]:
        """Return the names of the files and directories directly under `prefix`."""

    def acquire_lock(self) -> bool:
        """Take the operating system's lock. Return False where there is none; raise `BlockingIOError` if it is held."""

    def claim_lease(self, lease: bytes, previous: bytes | None) -> bool:
        """Write `lease` if the stored one is `previous`, which fences earlier holders. Return whether it was."""

    def write_file(self, key: str, data: bytes) -> None:
        """Replace the content of `key` with `data`, atomically and durably."""

    def close(self) -> None:
        """Give up the lock and the right to write."""


def open_backend(location: str | os.PathLike[str], *, long_retries: bool = False) -> StorageBackend:
    """Return the backend of `location`. With `long_retries`, requests to S3 are retried for minutes, not seconds."""
    text = os.fspath(location)
    if text.startswith("s3://"):
        return S3Backend(text.rstrip("/"), long_retries)
    if "://" in text:
        raise StoreError(f"Invalid store {text!r}: expected a directory or s3://BUCKET/PATH")
    return LocalBackend(Path(text))
