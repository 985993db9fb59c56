"""A simulator's own environment variables: `simulator.setup` and `simulator.environment`."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from lensloop.simulators.errors import SimulatorError

THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "DUCC0_NUM_THREADS",
    "PJRT_NPROC",  # The only one that XLA reads.
)
_SHELL_VARIABLES = {"_", "SHLVL", "PWD", "OLDPWD"}

type EnvironmentChanges = Mapping[str, str | None]
"""Values by variable name; None unsets the variable."""


@contextlib.contextmanager
def override_environment(overrides: EnvironmentChanges) -> Iterator[None]:
    """Apply `overrides` to this process's environment until the block ends."""
    original_values = {name: os.environ.get(name) for name in overrides}
    _update_environment(overrides)
    try:
        yield
    finally:
        _update_environment(original_values)


def resolve_environment(setup: str | None, variables: Mapping[str, str | int], scratch: Path) -> EnvironmentChanges:
    """Return the changes that a simulator's settings make to this process's environment.

    Args:
        setup: Bash commands, which run in the working directory.
        variables: Values to set afterwards, in which `$NAME` is expanded.
        scratch: The directory for a temporary file.
    """
    changes = _run_setup(setup, scratch) if setup else {}
    with override_environment(changes):
        changes |= {name: os.path.expandvars(str(value)) for name, value in variables.items()}
    if (thread_count := changes.get("OMP_NUM_THREADS")) and thread_count.isdecimal():
        # Otherwise each rank of an MPI program would start a BLAS pool for all of the simulation's CPUs.
        return {**dict.fromkeys(THREAD_COUNT_VARIABLES, thread_count), **changes}
    return changes


def _run_setup(setup: str, scratch: Path) -> dict[str, str | None]:
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        script = f"{setup}\n/usr/bin/env -0 > {shlex.quote(file.name)}"
        exit_code = subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL).returncode
        entries = os.fsdecode(Path(file.name).read_bytes()).split("\0")[:-1]
    if exit_code or not entries:
        raise SimulatorError(f"simulator.setup exited with status {exit_code} before its end; correct its commands")
    values = dict(entry.partition("=")[::2] for entry in entries)
    names = (values.keys() | os.environ.keys()) - _SHELL_VARIABLES
    return {name: values.get(name) for name in names if values.get(name) != os.environ.get(name)}


def _update_environment(changes: EnvironmentChanges) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
