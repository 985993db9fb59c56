"""Call a user's code so that the result depends on its parameters, its seed and its recorded files alone."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lensloop.simulators.user.function import load_function
from lensloop.simulators.user.sandbox.in_memory import deserialize_function, is_in_memory_target
from lensloop.simulators.user.sandbox.outputs import export_logs, export_outputs
from lensloop.simulators.user.sandbox.programs import ProgramMonitor
from lensloop.simulators.user.sandbox.seeding import find_module_generators, seed_generators
from lensloop.simulators.user.sandbox.tracing import DependencyTracer
from lensloop.simulators.user.sandbox.workspace import Workspace
from lensloop.simulators.user.sources import Dependencies, Sources

CONFIG_DIRECTORY_VARIABLE = "LENSLOOP_CONFIG_DIR"
_IMPORT_STREAM = 2**31


class Sandbox:
    """Isolates calls from each other, and is no security boundary. It changes the process's global state."""

    def __init__(self, sources: Sources, scratch: Path, ignored_names: Iterable[str] = ()) -> None:
        """Create the workspace, and make it the working directory.

        Args:
            sources: The simulator's files.
            scratch: The directory that holds the workspace.
            ignored_names: Files that never count as dependencies.
        """
        self._workspace = Workspace(sources, scratch)
        self._tracer = DependencyTracer(self._workspace, ignored_names)
        self._programs = ProgramMonitor()
        self._generators: list[Any] = []
        self._functions, self._pickled_generators = sources.functions, list[Any]()
        self._needs_reset = False
        self._module_names: set[str] = set()
        self._working_directory = self.directory = self._workspace.directory
        os.environ[CONFIG_DIRECTORY_VARIABLE] = sources.directory
        self._change_directory()

    @property
    def dependencies(self) -> Dependencies:
        return self._tracer.dependencies

    def load_function(self, target: str, stage: str) -> Callable[..., Any]:
        """Import the function `target` from the workspace, and record what that reads under `stage`."""
        if (path := Path(target)).is_absolute() and path.parent.resolve() == self._workspace.original:
            target = path.name
        # Every worker must draw the same values on import.
        with self.run_stage(stage, 0, _IMPORT_STREAM):
            if is_in_memory_target(target):
                function, generators = deserialize_function(target, self._functions, self.directory)
                self._pickled_generators += generators
            else:
                function = load_function(target, self.directory)
        self._module_names.add(getattr(function, "__module__", ""))
        self._generators = self._pickled_generators + find_module_generators(
            module
            for name, module in list(sys.modules.items())
            if name in self._module_names
            or str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{self._workspace.root}/")
        )
        self._working_directory = Path.cwd()
        if self._working_directory.is_relative_to(self._workspace.original):  # The script called `os.chdir`.
            replica = self._workspace.to_replica(self._working_directory)
            self._working_directory = replica if replica.is_dir() else self._working_directory
        export_logs(self._workspace)
        self._workspace.adopt_changes()
        return function

    @contextlib.contextmanager
    def isolate_call(self, seed: int, matched_row: int | None = None) -> Iterator[None]:
        """Run one simulation, save what it has written, and restore the workspace.

        Args:
            seed: The simulation's seed.
            matched_row: Its row, if other points have that seed.
        """
        if self._needs_reset:
            self._workspace.reset()
        self._needs_reset = True
        self._change_directory()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # The result stands, and the next call tries again.
                export_logs(self._workspace)
                export_outputs(self._workspace, seed, matched_row)
                self._workspace.reset()
                self._needs_reset = False

    @contextlib.contextmanager
    def run_stage(self, stage: str, seed: int, stream: int = 0) -> Iterator[None]:
        """Seed the shared generators from `seed` and `stream`, and record the block's dependencies under `stage`."""
        self.seed_generators(seed, stream)
        with self._tracer.trace_stage(stage), self._programs.detect_kills():
            yield

    def seed_generators(self, seed: int, stream: int) -> None:
        """Seed the generators that calls share from `seed` and `stream`."""
        seed_generators(seed, stream, self._generators)

    def _change_directory(self) -> None:
        os.chdir(self._working_directory)
        os.environ["PWD"] = str(self._working_directory)
