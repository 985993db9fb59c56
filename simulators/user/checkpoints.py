"""Give a simulation its checkpoint directory."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.environment import override_environment

CHECKPOINT_VARIABLE = "LENSLOOP_CHECKPOINT_DIR"
LOCK_TIMEOUT_SECONDS = 300
"""A worker that has lost its driver exits within the default `simulator.cut_off`. A dead node's lock may never go."""


def get_checkpoint_directory() -> str | None:
    """Return the checkpoint directory of the running simulation, if it has one."""
    return os.environ.get(CHECKPOINT_VARIABLE)


@contextlib.contextmanager
def use_checkpoint_directory(directory: Path | None) -> Iterator[None]:
    """Create and lock `directory`, and make it the current checkpoint directory until the block ends."""
    if directory is None:
        yield
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock_file = directory.with_suffix(".lock").open("a")
    except OSError as error:
        raise SimulatorError(
            f"cannot create {directory}: {error.strerror}; set simulator.work_directory to one that all nodes share"
        ) from None
    with lock_file, override_environment({CHECKPOINT_VARIABLE: str(directory)}):
        _wait_for_lock(lock_file.fileno())  # A worker of a killed driver may still be running this row.
        yield


def _wait_for_lock(descriptor: int) -> None:
    for _ in range(LOCK_TIMEOUT_SECONDS):
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(1)
        except OSError:  # Some file systems have no locks.
            return
