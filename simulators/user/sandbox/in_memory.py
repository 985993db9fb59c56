"""Functions that a dict config holds as objects: closures, lambdas, and those of a notebook.

Workers receive them pickled. A store keeps only a name and a digest, since nothing in a store is unpickled.
"""

import contextlib
import dis
import hashlib
import json
import re
import subprocess
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.sandbox.seeding import GENERATOR_TYPES

MAX_PICKLE_BYTES = 2**28
_TARGET = re.compile(r"<function \S+ [0-9a-f]{16}>")
_FIND_MISSING_MODULES = """
import importlib.util, json, sys
print(json.dumps([name for name in json.load(sys.stdin) if not importlib.util.find_spec(name)]))
"""


def is_in_memory_target(target: str | None) -> bool:
    """Return whether the config value `target` stands for a function object, and not for one in a file."""
    return bool(target and _TARGET.fullmatch(target))


def serialize_function(function: Callable[..., Any]) -> tuple[str, bytes]:
    """Return the config value that stands for `function`, and the pickle that workers load.

    The value holds a digest of the function's bytecode and of every value that it refers to. It does not depend on
    line numbers or on the process, so the same definition gives the same value after a notebook restarts.
    """
    name = re.sub(r"\W", "", getattr(function, "__name__", "")) or type(function).__name__
    local_packages = _list_local_packages()
    try:
        fingerprint = _Fingerprint(local_packages)
        with _pickle_by_value(local_packages):
            fingerprint.add_value(function)
            # One pickle keeps the identity between these generators and those that the function uses.
            payload = cloudpickle.dumps((function, fingerprint.generators))
    except Exception as error:  # An object's `__reduce__` may raise anything.
        raise SimulatorError(
            f"the function {name} cannot be sent to workers ({error}); create that object inside the function, "
            'or move the function to a file and give "FILE.py:FUNCTION"'
        ) from None
    if len(payload) > MAX_PICKLE_BYTES:
        raise SimulatorError(
            f"the function {name} refers to {len(payload) >> 20} MB of data, and the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MB; let it read large arrays from files"
        )
    return f"<function {name} {fingerprint.digest.hexdigest()[:16]}>", payload


def require_function(target: str, functions: Mapping[str, bytes]) -> None:
    """Raise `SimulatorError` if `target` stands for a function whose pickle is not among `functions`."""
    if is_in_memory_target(target) and target not in functions:
        raise SimulatorError(
            f"the simulator is {target}, a Python object that a store does not keep; "
            "define it again in Python, and call lensloop.resume(store, config=config) with it"
        )


def deserialize_function(
    target: str, functions: Mapping[str, bytes], directory: Path
) -> tuple[Callable[..., Any], list[Any]]:
    """Return a function, and the random generators that it refers to. This changes `sys.path`.

    Args:
        target: The config value that stands for it.
        functions: The results of `serialize_function` in the driver's process.
        directory: Where the function's own `import` statements find local modules.
    """
    require_function(target, functions)
    sys.path.insert(0, str(directory))
    return cloudpickle.loads(functions[target])


def _list_local_packages() -> set[str]:
    """Return the loaded top-level modules that a worker could not import, such as files beside a notebook."""
    names = [
        name
        for name, module in list(sys.modules.items())
        if name.isidentifier() and name not in sys.stdlib_module_names and _is_source_module(module, name)
    ]
    # Only a new interpreter knows `sys.path` without this process's additions.
    command = [sys.executable, "-P", "-c", _FIND_MISSING_MODULES]
    output = subprocess.run(command, input=json.dumps(names), capture_output=True, text=True, check=True).stdout
    return {"__main__", *json.loads(output.splitlines()[-1])}


def _is_source_module(module: Any, name: str) -> bool:
    attributes = getattr(module, "__dict__", {})
    is_source = str(attributes.get("__file__")).endswith(".py") or "__path__" in attributes
    return is_source and attributes.get("__name__") == name != "__main__"


@contextlib.contextmanager
def _pickle_by_value(packages: set[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in packages - {"__main__"} - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


class _Fingerprint:
    """Hashes an object graph. A pickle will not do: it holds file names, random class ids and the order of sets."""

    def __init__(self, local_packages: set[str]) -> None:
        self.digest = hashlib.sha256()
        self.generators: list[Any] = []
        self._local_packages = local_packages
        # Holding each object prevents the reuse of its id.
        self._visited: dict[int, tuple[int, Any]] = {}

    def add_value(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self.digest.update(ascii(value).encode() + b"\0")
        elif type(value) in (tuple, frozenset, set):
            self._add_parts(value, value if type(value) is tuple else sorted(value, key=repr))
        elif id(value) in self._visited:
            self.add_value(f"reference {self._visited[id(value)][0]}")
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_parts(value, self._list_parts(value))

    def _add_parts(self, value: Any, parts: Any) -> None:
        self.digest.update(f"{type(value).__name__} {len(parts)}".encode())
        for part in parts:
            self.add_value(part)

    def _list_parts(self, value: Any) -> list[Any]:
        """Return the values that define `value`."""
        if isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)  # Each simulation reseeds it, so its state does not matter.
            return []
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if type(value) is list:
            return value
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, types.ModuleType):
            return [value.__name__, *(_list_attributes(value) if self._is_local(value.__name__) else ())]
        if isinstance(value, type):
            is_local = self._is_local(value.__module__)
            return [value.__qualname__, *((value.__bases__, *_list_attributes(value)) if is_local else ())]
        if isinstance(value, types.FunctionType):
            return self._list_function_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if hasattr(value, "__wrapped__"):  # A cached or compiled function, whose own state varies.
            return [value.__wrapped__]
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _list_function_parts(self, function: types.FunctionType) -> list[Any]:
        module_name = function.__globals__.get("__name__", "")
        if not self._is_local(module_name) and getattr(sys.modules[module_name], function.__name__, None) is function:
            return [module_name, function.__name__]
        global_names = _list_global_names(function.__code__) if self._is_local(module_name) else set()
        referenced = [(name, function.__globals__[name]) for name in sorted(global_names & function.__globals__.keys())]
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, *referenced, *cells]

    def _is_local(self, module_name: Any) -> bool:
        return module_name not in sys.modules or module_name.partition(".")[0] in self._local_packages


def _list_attributes(namespace: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a module or class, without the bookkeeping that Python adds."""
    return [
        (name, value)
        for name, value in vars(namespace).items()
        if name != "_abc_impl" and (not name.startswith("__") or isinstance(value, types.FunctionType))
    ]


def _list_global_names(code: types.CodeType) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*(_list_global_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
