"""The backend for S3 and compatible object stores."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from lensloop.storage.backends.retries import AttemptError, RetryPolicy
from lensloop.storage.errors import LeaseLostError, StoreError, WriteError
from lensloop.storage.layout import LEASE

if TYPE_CHECKING:
    from obstore.store import S3Store

WRITER_RETRY_SECONDS = 240.0
WRITER_STALL_SECONDS = 2.0
"""A writer abandons a request that makes no progress for this long, so that its heartbeat does not expire."""
READER_STALL_SECONDS = 16.0
UPLOAD_BYTES_PER_SECOND = 2**19
"""obstore counts only received bytes as progress, so an upload is allowed the time that it takes at this rate."""
MAX_CONFLICTS = 8

_CREDENTIAL_SOURCES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
"""The variables that each of obstore's credential providers needs. Without one whole set, it uses the instance's."""
_PERSISTENT_ERROR = re.compile(r"status code: (?!408|429)(4\d\d|501)(?!.*RequestTimeout)", re.DOTALL)


class S3Backend:
    """The `StorageBackend` of the URL `location`. With `long_retries`, requests are retried for minutes.

    Each write is conditional on an ETag read before the lease was last verified, so a driver that is suspended
    between that check and its write cannot overwrite its successor's data. obstore does not retry such a write after
    a timeout or a reset, so its retries are disabled in favour of `retry_policy`.
    """

    def __init__(self, location: str, long_retries: bool) -> None:
        from obstore import exceptions

        _require_credentials(location)
        self.location = location
        self.retry_policy = RetryPolicy(WRITER_RETRY_SECONDS if long_retries else 0.0)
        self._stall_seconds = WRITER_STALL_SECONDS if long_retries else READER_STALL_SECONDS
        self._errors = exceptions
        self._clients: dict[float, S3Store] = {}
        self._etags: dict[str, str | None] = {}
        self._lease: bytes | None = None

    def read_file(self, key: str) -> bytes | None:
        return self.retry_policy.run_operation(lambda attempt: self._read_and_cache_etag(key, attempt))

    def list_directory(self, prefix: str) -> list[str]:
        def list_once(attempt: int) -> list[str]:
            with self._translate_read_errors(prefix):
                listing = self._get_client(attempt).list_with_delimiter(prefix or None)
            paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
            return [path.rsplit("/", 1)[-1] for path in paths]

        return self.retry_policy.run_operation(list_once)

    def acquire_lock(self) -> bool:
        return False

    def claim_lease(self, lease: bytes, previous: bytes | None) -> bool:
        def claim_once(attempt: int) -> bool:
            current, etag = self._read_with_etag(LEASE, attempt)
            if current == previous and self._write_if_unchanged(LEASE, lease, etag, attempt):
                return True
            # An earlier attempt may have been applied although its response was lost.
            return self._read_with_etag(LEASE, attempt)[0] == lease

        if self.retry_policy.run_operation(claim_once):
            self._lease = lease
        return self._lease == lease

    def write_file(self, key: str, data: bytes) -> None:
        def write_once(attempt: int) -> None:
            for _ in range(MAX_CONFLICTS):
                etag = self._etags.get(key)
                if self._lease is None or self._read_with_etag(LEASE, attempt)[0] != self._lease:
                    raise LeaseLostError(self.location)
                if self._write_if_unchanged(key, data, etag, attempt):
                    return
                self._read_and_cache_etag(key, attempt)
            raise WriteError(
                f"{self.location}: the server refuses each conditional write of {key}; it must honour ETags"
            )

        self.retry_policy.run_operation(write_once)

    def close(self) -> None:
        self._lease = None

    def _get_client(self, attempt: int, upload_bytes: int = 0) -> S3Store:
        """Return a client whose timeout suits the upload. From the fourth attempt it doubles, for slow networks."""
        from obstore.store import S3Store

        seconds = max(self._stall_seconds, 2 ** math.ceil(math.log2(1 + upload_bytes / UPLOAD_BYTES_PER_SECOND)))
        seconds *= 2 ** min(max(attempt - 2, 0), 4)
        if seconds not in self._clients:
            endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
            self._clients[seconds] = S3Store.from_url(
                self.location,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "read_timeout": timedelta(seconds=seconds),
                    "timeout": timedelta(minutes=5, seconds=seconds),
                },
                retry_config={"max_retries": 0},
            )
        return self._clients[seconds]

    def _read_and_cache_etag(self, key: str, attempt: int) -> bytes | None:
        data, etag = self._read_with_etag(key, attempt)
        if self._lease:
            self._etags[key] = etag  # Saves the next write a failed precondition.
        return data

    def _read_with_etag(self, key: str, attempt: int) -> tuple[bytes | None, str | None]:
        with self._translate_read_errors(key):
            try:
                result = self._get_client(attempt).get(key)
            except FileNotFoundError as error:
                if _is_bucket_missing(error):
                    raise
                return None, None
            etag = result.meta["e_tag"]
            return bytes(result.bytes()), etag

    def _write_if_unchanged(self, key: str, data: bytes, etag: str | None, attempt: int = 0) -> bool:
        mode: Any = {"e_tag": etag} if etag else "create"
        try:
            self._etags[key] = self._get_client(attempt, len(data)).put(key, data, mode=mode)["e_tag"]
        except self._errors.PreconditionError, self._errors.AlreadyExistsError:
            return False
        except (self._errors.BaseError, OSError) as error:
            cause = f"{self.location}: cannot write {key}: {_get_first_line(error)}"
            message = f"{cause}. What was committed is safe; fix the cause, then run `lensloop resume {self.location}`"
            raise AttemptError(WriteError(message), cause, is_transient=_is_transient(error)) from None
        return True

    @contextlib.contextmanager
    def _translate_read_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except (self._errors.BaseError, OSError) as error:
            if _is_bucket_missing(error):
                bucket = self.location.removeprefix("s3://").partition("/")[0]
                raise StoreError(
                    f"{self.location}: the bucket {bucket!r} does not exist; "
                    "correct its name or AWS_ENDPOINT_URL, or create it"
                ) from None
            cause = f"{self.location}: cannot read {key or 'the bucket'}: {_get_first_line(error)}"
            message = f"{cause}; check the bucket's name, AWS_ENDPOINT_URL, AWS_REGION and the credentials"
            raise AttemptError(StoreError(message), cause, is_transient=_is_transient(error)) from None


def _require_credentials(location: str) -> None:
    """Raise where obstore would query the cloud's metadata address, unless the user has allowed that."""
    if (
        any(all(map(os.environ.get, names)) for names in _CREDENTIAL_SOURCES)
        or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
        or os.environ.get("AWS_EC2_METADATA_DISABLED") == "false"
    ):
        return
    for names in _CREDENTIAL_SOURCES:
        if any(map(os.environ.get, names)):
            missing, present = sorted(names, key=lambda name: bool(os.environ.get(name)))
            raise StoreError(f"{location}: incomplete S3 credentials: {present} is set without {missing}; set both")
    raise StoreError(
        f"{location}: no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "or AWS_EC2_METADATA_DISABLED=false to use an EC2 instance's role"
    )


def _is_bucket_missing(error: Exception) -> bool:
    return "<Code>NoSuchBucket</Code>" in str(error)


def _is_transient(error: Exception) -> bool:
    """Return False for a client error, such as expired credentials. S3 also reports RequestTimeout as status 400."""
    return not _PERSISTENT_ERROR.search(str(error))


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:400]
