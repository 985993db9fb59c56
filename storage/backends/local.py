"""The backend for local and network file systems."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from lensloop.storage.backends.retries import AttemptError, RetryPolicy
from lensloop.storage.errors import LeaseLostError, StoreError, WriteError
from lensloop.storage.layout import DRIVER, LEASE

_ENOTSUPP = 524
"""A code of the Linux kernel that `errno` lacks. Cray's DVS returns it for `flock`."""
_NO_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_PERSISTENT_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EFBIG)


class LocalBackend:
    """The `StorageBackend` of the directory `root`. Files are written to a staging directory, then renamed.

    A new driver removes its predecessors' staging directories, which fences them even where `flock` is unsupported.
    """

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self.root = root.expanduser().absolute()
        self.retry_policy = RetryPolicy()
        self._lock: int | None = None
        self._staging_directory = f"{DRIVER}/writing-{uuid.uuid4().hex}"

    def read_file(self, key: str) -> bytes | None:
        return self._read_with_retries(key, Path.read_bytes)

    def list_directory(self, prefix: str) -> list[str]:
        return self._read_with_retries(prefix, os.listdir) or []

    def acquire_lock(self) -> bool:
        try:
            (self.root / DRIVER).mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.root / DRIVER / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError as error:
            if error.errno in _NO_LOCK_ERRNOS:
                return False
            raise StoreError(f"{self.location}: cannot create its lock file: {error.strerror}") from None
        return True

    def claim_lease(self, lease: bytes, previous: bytes | None) -> bool:
        if self.read_file(LEASE) != previous:
            return False
        with self._translate_write_errors(LEASE):
            (self.root / self._staging_directory).mkdir()
            for directory in (self.root / DRIVER).glob("writing-*"):
                if directory != self.root / self._staging_directory:
                    # The rename is the fence: a directory that is being emptied could still receive a file.
                    shutil.rmtree(
                        directory.rename(directory.with_name(f"writing-{uuid.uuid4().hex}")), ignore_errors=True
                    )
        self.write_file(LEASE, lease)
        return True

    def write_file(self, key: str, data: bytes) -> None:
        def write_once(_: int) -> None:
            try:
                _replace_file(self.root / key, self.root / self._staging_directory / uuid.uuid4().hex, data)
            except OSError as error:
                self._require_lease(error)
                raise self._make_write_failure(key, error) from None

        self.retry_policy.run_operation(write_once)

    def rename_root(self, root: Path) -> None:
        """Rename the store's directory to `root`, with its lock held."""
        with self._translate_write_errors(root.name):
            self.root = self.root.rename(root)
            _sync_directory(root.parent)

    def close(self) -> None:
        shutil.rmtree(self.root / self._staging_directory, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _read_with_retries[Result](self, key: str, read: Callable[[Path], Result]) -> Result | None:
        """Return None if `key` does not exist. On NFS, a file that is replaced while it is read gives ESTALE."""

        def read_once(_: int) -> Result | None:
            try:
                return read(self.root / key)
            except FileNotFoundError, NotADirectoryError, IsADirectoryError:
                return None
            except OSError as error:
                cause = f"{self.location}: cannot read {key or 'the directory'}: {error.strerror}"
                raise AttemptError(StoreError(cause), cause, is_transient=_is_transient(error)) from None

        return self.retry_policy.run_operation(read_once)

    def _require_lease(self, error: OSError) -> None:
        """Raise `LeaseLostError` if the cause of `error` is that a successor has removed the staging directory."""
        if error.errno in (errno.ENOENT, errno.ESTALE) and self.read_file(LEASE):
            staging_name = Path(self._staging_directory).name
            if staging_name not in self.list_directory(DRIVER):
                raise LeaseLostError(self.location) from None

    def _make_write_failure(self, key: str, error: OSError) -> AttemptError:
        cause = f"{self.location}: cannot write {key}: {error.strerror}"
        remedy = "free some space" if error.errno in _NO_SPACE_ERRNOS else "fix the cause"
        message = f"{cause}. What was committed is safe; {remedy}, then run `lensloop resume {self.location}`"
        return AttemptError(WriteError(message), cause, is_transient=_is_transient(error))

    @contextlib.contextmanager
    def _translate_write_errors(self, key: str) -> Iterator[None]:
        """Raise at once, for operations that are not idempotent."""
        try:
            yield
        except OSError as error:
            self._require_lease(error)
            raise self._make_write_failure(key, error).error from None


def _is_transient(error: OSError) -> bool:
    return error.errno not in _PERSISTENT_ERRNOS


def _replace_file(path: Path, temporary: Path, data: bytes) -> None:
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _make_directory(path.parent)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(path.parent)


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
