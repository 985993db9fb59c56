"""Container files: format detection, and the selectors of `FILE[SELECTOR, ...]`."""

import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Any

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import require_file

_SIGNATURES = {b"SIMPLE  =": "FITS", b"\x89HDF": "HDF5", b"PAR1": "Parquet", b"\x93NUMPY": "NumPy"}


def split_selectors(location: Path) -> tuple[Path, list[str]]:
    """Split `location`, `FILE` or `FILE[SELECTOR, ...]`, into the file, which must exist, and the selectors."""
    path, selectors = location, []
    if not location.exists() and (match := re.fullmatch(r"(.+)\[([^][]+)\]", str(location))):
        path, selectors = Path(match[1]), [selector.strip() for selector in match[2].split(",")]
    require_file(path)
    return path, selectors


def open_binary(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open `path` for reading bytes, decompressed if it ends in .gz."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def detect_format(path: Path) -> str:
    """Return "FITS", "HDF5", "Parquet", "NumPy" or "text" from the first bytes of `path`.

    The suffix is unreliable: surveys publish FITS files as .cat, .hsp and .sacc.
    """
    with wrap_read_errors(path, "a file"), open_binary(path) as file:
        prefix = file.read(16)
    return next((name for signature, name in _SIGNATURES.items() if prefix.startswith(signature)), "text")


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert a library's exception, while it reads `path` as `format_name`, to `SimulatorError`."""
    try:
        yield
    except SimulatorError:
        raise
    except (OSError, ValueError, TypeError, LookupError, EOFError, RuntimeError, zlib.error) as error:
        raise SimulatorError(
            f"{path} cannot be read as {format_name} ({error}); correct it, or save it again"
        ) from None


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Discard warnings and standard output. sacc prints its notices, which would corrupt `--json`."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


@contextmanager
def open_fits(path: Path) -> Iterator[Any]:
    """Open `path` as an Astropy `HDUList`."""
    # Deferred because importing Astropy takes 0.3 s, and workers do not need it.
    from astropy.io import fits

    with wrap_read_errors(path, "FITS"), suppress_library_output(), fits.open(path) as hdus:
        yield hdus


def resolve_name(path: Path, kind: str, requested: str, names: Sequence[str]) -> str:
    """Return the element of `names` that equals `requested`, ignoring case unless that is ambiguous.

    `path` and `kind`, such as "column", appear in the error message.
    """
    matches = [name for name in names if name == requested]
    matches = matches or [name for name in names if name.casefold() == requested.casefold()]
    if len(matches) != 1:
        raise SimulatorError(
            f"{path} has {len(matches) or 'no'} {kind} called {requested}; name one of {format_names(names)}"
        )
    return matches[0]


def format_names(names: Sequence[str], max_count: int = 24) -> str:
    """Join the first `max_count` of `names` with commas."""
    return ", ".join(names[:max_count]) + ", ..." * (len(names) > max_count)


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix the message of a reader's `SimulatorError` with the config key `key`."""
    try:
        yield
    except SimulatorError as error:
        raise SimulatorError(f"{key}: {error}") from None
