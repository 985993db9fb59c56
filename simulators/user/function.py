"""Python simulators: `"file.py:function"` or `"package.module:function"`."""

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import require_file
from lensloop.simulators.user.discovery import SourceFileSet, find_module_files, find_script_files


def find_function_files(target: str, directory: Path, *, runs_here: bool) -> SourceFileSet:
    """Find and check a function's files without executing them.

    Args:
        target: `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
        directory: The config's directory.
        runs_here: Whether a module outside `directory` must be installed on this machine.
    """
    module, function = _split_target(target)
    if module.endswith(".py"):
        if not runs_here and Path(module).is_absolute() and not Path(module).exists():
            return SourceFileSet()
        require_file(directory / module)
        _require_definition(directory / module, function)
        return find_script_files(directory, module)
    if local_paths := list(find_module_files(directory, module)):
        file_set = SourceFileSet()
        for path in local_paths:
            file_set |= find_script_files(directory, os.path.relpath(path, directory), directory)
        return file_set
    package = module.partition(".")[0]
    if runs_here and importlib.util.find_spec(package) is None:
        raise SimulatorError(
            f"there is no module {package}, installed or in {directory}; for a file, write FILE.py:FUNCTION"
        )
    installed = (paths for root in sys.path if root and (paths := list(find_module_files(Path(root), module))))
    return SourceFileSet(frozenset(map(str, next(installed, []))))


def load_function(target: str, directory: Path) -> Callable[..., Any]:
    """Import the function `target` as a script in `directory` would. This changes `sys.path`."""
    module, function = _split_target(target)
    if module.endswith(".py"):
        path = directory / module
        sys.path.insert(0, str(path.parent))
        is_name_in_use = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
        name = f"user_{path.stem}" if is_name_in_use or not path.stem.isidentifier() else path.stem
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        loaded_module = sys.modules[name]
    else:
        sys.path.insert(0, str(directory))
        loaded_module = importlib.import_module(module)
    if not callable(result := getattr(loaded_module, function, None)):
        raise _make_undefined_error(module, function)
    return result


def _split_target(target: str) -> tuple[str, str]:
    module, _, function = target.rpartition(":")
    if not function.isidentifier() or not (module.endswith(".py") or all(map(str.isidentifier, module.split(".")))):
        raise SimulatorError(
            f'{target!r} names no function; write "simulator.py:simulate" or "package.module:function"'
        )
    return module, function


def _require_definition(path: Path, function: str) -> None:
    try:
        source = path.read_bytes()
        ast.parse(source)
    except SyntaxError as error:
        raise SimulatorError(f"{path}, line {error.lineno}: {error.msg}") from None
    except OSError as error:
        raise SimulatorError(f"{path} cannot be read: {error.strerror}") from None
    if function.encode() not in source and b"import *" not in source:
        raise _make_undefined_error(path, function)


def _make_undefined_error(module: object, function: str) -> SimulatorError:
    return SimulatorError(f"{module} has no function {function}; define it, or correct the name")
