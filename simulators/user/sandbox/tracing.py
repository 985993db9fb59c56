"""Record the files that a simulator reads and the programs that it runs.

Inside the workspace, access times show the reads of every process. Outside it, an audit hook shows those of this
interpreter and the command lines that it starts, and the scripts that ran are searched for paths.
"""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import site
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.user.checkpoints import get_checkpoint_directory
from lensloop.simulators.user.digests import MODIFIED_DURING_CALL, compute_digest, get_signature
from lensloop.simulators.user.discovery import ARRAY_SUFFIXES, is_file, is_program
from lensloop.simulators.user.sandbox.workspace import Workspace
from lensloop.simulators.user.sources import Dependencies

MAX_SCRIPT_BYTES = 2**20
_CLOCK_TICK_NS = 20_000_000
"""File timestamps lag the clock by up to one kernel tick."""
_EVENTS = {"open", "os.rename", "os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "ctypes.dlopen"}
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/run", "/var/cache")
_LAUNCHER_NAMES = ("srun", "mpirun", "mpiexec")
"""Part of a cluster's system wherever they are installed, and upgraded without the user."""
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PATH_TOKEN = re.compile(r"(>\s*[\"']?)?([\w./+@~-]+)")


class DependencyTracer:
    """Accumulates the dependencies of all calls in this process, since a simulator may cache what it has read."""

    def __init__(self, workspace: Workspace, ignored_names: Iterable[str] = ()) -> None:
        """Install an audit hook for `workspace`. The files `ignored_names` never count as dependencies."""
        self.dependencies: Dependencies = {}
        self._workspace, self._ignored_names = workspace, set(ignored_names)
        packages = [_PACKAGE_DIRECTORY / name for name in ("", "simulators", "orchestrator", "learners", "storage")]
        installed = [*_SYSTEM_DIRECTORIES, *site.getsitepackages(), sys.prefix, sys.base_prefix, *packages]
        self._installed_prefixes = tuple(f"{os.path.realpath(str(path))}/" for path in installed)
        self._is_active, self._thread_state = False, threading.local()
        self._start_ns = 0
        self._read_paths: set[str] = set()
        self._truncated_paths: set[str] = set()
        self._external_reads: dict[str, tuple[str, str]] = {}
        self._external_outputs: set[str] = set()
        self._external_digests: dict[str, tuple[str, str]] = {}
        self._script_paths: dict[tuple[str, str], list[str]] = {}
        sys.addaudithook(self._handle_event)

    @contextlib.contextmanager
    def trace_stage(self, stage: str) -> Iterator[None]:
        """Add the files that the block reads or executes to `dependencies[stage]`."""
        self._read_paths, self._truncated_paths, self._external_reads = set(), set(), {}
        self._start_ns, self._is_active = time.time_ns() - _CLOCK_TICK_NS, True
        try:
            yield
        finally:
            self._is_active = False
            for path, digest in self._collect_digests().items():
                if digest and (name := self._workspace.get_name(path)) not in self._ignored_names:
                    self.dependencies.setdefault(stage, {})[name] = digest

    def _collect_digests(self) -> dict[str, str]:
        workspace, digests = self._workspace, {}
        self._read_paths.update(workspace.take_accessed_paths())
        workspace.read_paths |= self._read_paths
        queue = [*(self._read_paths - self._truncated_paths), *self._external_reads]
        while queue:
            if (path := queue.pop()) in digests:
                continue
            digests[path] = ""
            with contextlib.suppress(OSError, SimulatorError):  # It was a temporary file.
                digests[path] = workspace.get_digest(path) if path in workspace else self._get_external_digest(path)
                if digests[path]:
                    queue += self._search_script(path, digests[path])
        return digests

    def _get_external_digest(self, path: str) -> str:
        """Return the digest of an input outside the workspace, or "" if the file is the simulator's own output."""
        if path in self._external_outputs or not is_file(path):
            return ""
        signature, digest = self._external_reads.get(path, ("", ""))
        is_known = path in self._external_digests
        if Path(path).stat().st_ctime_ns >= self._start_ns and not is_known:
            if not is_program(path):
                return ""
            if not digest:
                return MODIFIED_DURING_CALL
        self._external_digests[path] = (signature, digest) if digest else self._hash_external(path)
        return self._external_digests[path][1]

    def _hash_external(self, path: str) -> tuple[str, str]:
        signature, cached = get_signature(path), self._external_digests.get(path)
        return cached if cached and cached[0] == signature else (signature, compute_digest(Path(path)))

    def _search_script(self, path: str, digest: str) -> list[str]:
        """Return the files that the script at `path` names and that access times would not reveal."""
        if (path, digest) not in self._script_paths:
            with Path(path).open("rb") as file:
                content = file.read(MAX_SCRIPT_BYTES)
            if path in self._workspace:
                self._workspace.mark_unread(path)
            is_script = content.startswith(b"#!") or path.endswith((".py", ".sh"))
            text = re.sub(r"(?m)^\s*#.*", "", content.decode(errors="replace")) if is_script else ""
            named_paths = self._resolve_tokens(text, [Path(path).parent, self._workspace.directory])
            modules = list(sys.modules.values())
            is_imported = any(getattr(module, "__dict__", {}).get("__file__") == path for module in modules)
            self._script_paths[path, digest] = [
                named
                for named in named_paths
                # In this interpreter, the audit hook misses only what extension modules and programs open.
                if not is_imported or named.lower().endswith(ARRAY_SUFFIXES) or is_program(named)
            ]
        return self._script_paths[path, digest]

    def _resolve_tokens(self, text: str, directories: list[Path]) -> Iterator[str]:
        tokens = {os.path.expanduser(token) for redirect, token in _PATH_TOKEN.findall(text) if not redirect}  # noqa: PTH111
        # In `$BIN/nbody`, the variable may hold the script's directory or any directory that the text names.
        prefixes = [*directories, Path.home(), *(Path(t) for t in tokens if t.startswith("/") and os.path.isdir(t))]  # noqa: PTH112
        for token in tokens:
            if token.startswith("/"):
                candidates = [token, *(f"{prefix}{token}" for prefix in prefixes)]
            else:
                candidates = [*(f"{directory}/{token}" for directory in directories), _find_program(token)]
            for path in map(os.path.normpath, candidates):
                if path in self._workspace:
                    if not self._workspace.has_access_times:
                        yield path
                elif self._is_external_file(path):
                    yield path

    def _is_external_file(self, path: str) -> bool:
        """Return whether `path` is a file of the user's outside the workspace, and no part of an installation."""
        if path.startswith(self._installed_prefixes) or not is_file(path):
            return False
        real_path, checkpoint_directory = Path(path).resolve(), get_checkpoint_directory()
        if Path(path).name in _LAUNCHER_NAMES or (
            checkpoint_directory and real_path.is_relative_to(Path(checkpoint_directory).resolve())
        ):
            return False
        if real_path.is_relative_to(self._workspace.root.parent) or str(real_path).startswith(self._installed_prefixes):
            return False
        is_cache = any(part in (".cache", ".config", "__pycache__", "site-packages") for part in real_path.parts)
        return not is_cache

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_active or event not in _EVENTS or getattr(self._thread_state, "is_handling", False):
            return
        self._thread_state.is_handling = True
        try:
            # An invalid argument is for the audited function to report.
            with contextlib.suppress(OSError, TypeError, ValueError, SimulatorError):
                self._record_event(event, arguments)
        finally:
            self._thread_state.is_handling = False

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, flags = _make_absolute(arguments[0]), arguments[2]
            if flags & (os.O_WRONLY | os.O_RDWR):
                if flags & os.O_APPEND and flags & os.O_CREAT and not flags & (os.O_EXCL | os.O_RDWR):
                    self._workspace.add_log(path)
                self._record_write(path, is_truncated=bool(flags & os.O_TRUNC))
            else:
                self._record_read(importlib.util.source_from_cache(path) if path.endswith(".pyc") else path)
        elif event == "os.rename":
            self._external_outputs.add(_make_absolute(arguments[1]))
        elif event == "ctypes.dlopen":
            self._record_read(_make_absolute(arguments[0]))
        else:
            words = [os.fsdecode(word) for word in [arguments[0], *(arguments[1] if arguments[1:] else ())]]
            directory = Path(_make_absolute(arguments[2] or ".") if event == "subprocess.Popen" else Path.cwd())
            whole_paths = [os.path.normpath(directory / word) for word in words]
            for path in [*whole_paths, *self._resolve_tokens(" ".join(words), [directory])]:
                if path not in self._workspace or not self._workspace.has_access_times:
                    self._record_read(path)

    def _record_read(self, path: str) -> None:
        if path in self._workspace:
            self._read_paths.add(path)
        elif path not in self._external_reads and path not in self._external_outputs and self._is_external_file(path):
            if Path(path).stat().st_ctime_ns >= self._start_ns and path not in self._external_digests:
                return  # This call has produced it.
            self._external_reads[path] = self._hash_external(path)

    def _record_write(self, path: str, *, is_truncated: bool) -> None:
        if path not in self._workspace:
            self._external_outputs.add(path)
            return
        if is_truncated and path not in self._read_paths and path not in self._truncated_paths:
            if self._workspace.is_accessed(path):
                self._read_paths.add(path)
            else:
                self._truncated_paths.add(path)
        self._workspace.detach_link(path, keep_content=not is_truncated)


def _make_absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100


@functools.lru_cache(4096)
def _find_program(name: str) -> str:
    return (shutil.which(name) if "/" not in name and name[:1].isalpha() else None) or ""
