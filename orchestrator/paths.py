"""Path types, and error handling for output files."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from lensloop.orchestrator.errors import InputError

type Location = str | os.PathLike[str]
"""A file system path, or the URL of a store."""


@contextlib.contextmanager
def prepare_output_path(path: Location) -> Iterator[Path]:
    """Create the parent directory of `path` and yield `path`. An `OSError` in the block becomes an `InputError`."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a directory; expected the path of an output file")
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        yield Path(path)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or path}: {error.strerror}; choose another path") from None
