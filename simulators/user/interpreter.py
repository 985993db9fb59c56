"""Call a Python simulator in another interpreter, which needs NumPy but not lensloop."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.results import ExitError, ResultError

_SCRIPT = Path(__file__).with_name("interpreter_script.py")


class InterpreterSimulator:
    """Starts the interpreter for each call. It inherits this process's standard output and error."""

    def __init__(self, interpreter: str, target: str, directory: Path, scratch: Path) -> None:
        """Check that the interpreter exists.

        Args:
            interpreter: A name on PATH, or a path, in which `~` and `$NAME` are expanded.
            target: `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
            directory: The workspace's replica of the config's directory.
            scratch: The parent of each call's temporary directory.
        """
        if not (program := shutil.which(os.path.expanduser(os.path.expandvars(interpreter)))):  # noqa: PTH111
            raise SimulatorError(f"simulator.interpreter = {interpreter!r} is not on this node, or is not executable")
        module, _, function = target.rpartition(":")
        if module.endswith(".py"):
            directory, module = (directory / module).parent, Path(module).stem
        self._command, self._scratch = [program, str(_SCRIPT), str(directory), module, function], scratch

    def __call__(self, params: Mapping[str, float], seed: int) -> np.ndarray | dict[str, np.ndarray]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as directory:
            output_path = Path(directory, "result.npz")
            command = [*self._command, json.dumps(params), str(seed), str(output_path)]
            if exit_code := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
                raise ExitError(exit_code)
            try:
                with np.load(output_path) as file:
                    arrays = dict(file)
            except FileNotFoundError, ValueError:
                raise ResultError("returned no array of real numbers") from None
        return arrays["-"] if "-" in arrays else {name.removeprefix("-"): values for name, values in arrays.items()}
