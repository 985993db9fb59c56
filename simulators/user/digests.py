"""Content digests of a simulator's files."""

import functools
import hashlib
import os
from pathlib import Path

from lensloop.simulators.errors import SimulatorError

LARGE_FILE_BYTES = 2**26
"""The digest of a larger file ends with its `stat` signature, so that an untouched file is not read again."""
MODIFIED_DURING_CALL = "modified during the call"
"""Stands for the digest of a file whose content at the time of reading is unknown."""


def get_signature(path: str | Path) -> str:
    """Return a string that changes with every write to the file at `path`, or "" if there is no file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def compute_digest(path: Path, recorded_digest: str = "") -> str:
    """Return the SHA-256 of a file's content, followed for a large file by `@` and its signature.

    Args:
        path: The file.
        recorded_digest: An earlier digest of the file. It is returned if its signature still holds.
    """
    try:
        if path.stat().st_size <= LARGE_FILE_BYTES:
            return _hash_file(path)
        signature = get_signature(path)
        return recorded_digest if recorded_digest.endswith(f"@{signature}") else _hash_large_file(path, signature)
    except OSError as error:
        raise SimulatorError(f"{path} cannot be read: {error.strerror}") from None


def is_same_content(digest: str, other_digest: str) -> bool:
    """Return whether `digest` and `other_digest` describe the same content, whatever their signatures."""
    # Release 0.1.0 recorded only the size of a file over 1 GiB.
    if digest.endswith(" bytes") and "@" in other_digest:
        return digest == f"{other_digest.split(':')[1]} bytes"
    return digest.partition("@")[0] == other_digest.partition("@")[0]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _hash_large_file(path: Path, signature: str) -> str:
    return f"{_hash_file(path)}@{signature}"
