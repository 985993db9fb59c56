"""A proxy for an object in a subprocess that cannot outlive its owner. The process supervisor is the other side."""

import contextlib
import fcntl
import math
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from lensloop.simulators.user.environment import THREAD_COUNT_VARIABLES
from lensloop.simulators.user.results import ExitError

MAX_OUTPUT_BYTES = 2000
JAX_PREALLOCATION_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def make_limited_environment(cpus: float) -> dict[str, str]:
    """Return this process's environment, with every thread pool limited to `cpus`, and without Ray's token."""
    environment = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    # By default JAX takes 75% of a GPU's memory at once, which leaves too little for a second process.
    environment.setdefault(JAX_PREALLOCATION_VARIABLE, "false")
    return environment | dict.fromkeys(THREAD_COUNT_VARIABLES, str(max(1, math.floor(cpus))))


def make_simulator_environment(cpus: float, gpus: float) -> dict[str, str]:
    """Return the environment of a simulator that has `cpus` CPUs and `gpus` GPUs.

    An inherited OMP_NUM_THREADS below `cpus` is kept, since a simulator may share its CPUs among several processes.
    """
    inherited_count = os.environ.get("OMP_NUM_THREADS", "")
    environment = make_limited_environment(min(cpus, int(inherited_count)) if inherited_count.isdecimal() else cpus)
    if gpus >= 1 and JAX_PREALLOCATION_VARIABLE not in os.environ:
        del environment[JAX_PREALLOCATION_VARIABLE]  # It avoids fragmentation on a GPU that is not shared.
    return environment


class SubprocessProxy:
    """`send` a class and its arguments, then names of its methods; `receive` one reply for each."""

    def __init__(self, environment: Mapping[str, str], scratch: str | None = None, grace: float = 1.0) -> None:
        """Start the subprocess.

        Args:
            environment: Its environment variables.
            scratch: The parent of its scratch directory; by default, the temporary directory.
            grace: Seconds between SIGTERM and SIGKILL when it is stopped.
        """
        self.scratch = Path(tempfile.mkdtemp(prefix="ll-", dir=scratch))
        self._output_file = tempfile.TemporaryFile("a+b", buffering=0, dir=self.scratch)  # noqa: SIM115
        # TemporaryFile ignores the "a". Without O_APPEND, a write after truncation is padded with NUL bytes.
        fcntl.fcntl(self._output_file, fcntl.F_SETFL, os.O_APPEND)
        self._control_socket, remote_control_socket = socket.socketpair()
        self._channel, remote_channel = Pipe()
        with remote_control_socket, remote_channel:
            descriptors = (remote_control_socket.fileno(), remote_channel.fileno())
            command = [
                sys.executable,
                "-uP",
                "-m",
                f"{__package__}.process_supervisor",
                *map(str, (*descriptors, self.scratch, grace)),
            ]
            self._launcher = subprocess.Popen(
                command,
                pass_fds=descriptors,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=self._output_file,
                start_new_session=True,
            )
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)
        self._poller.register(self._control_socket, select.POLLIN)

    def send(self, target: Callable[..., Any] | str, *arguments: Any) -> None:
        """Ask the subprocess to call `target`, a class or the name of a method, with `arguments`."""
        with contextlib.suppress(ConnectionError):  # `receive` reports the exit code.
            self._channel.send((target, arguments))

    def poll(self, seconds: float) -> bool:
        """Return whether a reply arrives, or the subprocess exits, within `seconds`."""
        return bool(self._poller.poll(1000 * min(max(seconds, 0), 1e6)))

    def receive(self) -> Any:
        """Return the next reply. Raise what the call raised, or `ExitError` if the subprocess exited."""
        try:
            # A process that it forked may hold the channel open, so the supervisor reports its exit.
            if self._channel.fileno() not in dict(self._poller.poll()):
                raise EOFError
            value, error = self._channel.recv()
        except EOFError, OSError:
            raise ExitError(int(self._control_socket.recv(16) or -signal.SIGKILL)) from None
        if error:
            raise error
        return value

    def call(self, target: Callable[..., Any] | str, *arguments: Any) -> Any:
        """Call `target` with `arguments` in the subprocess, and return the result."""
        self.send(target, *arguments)
        return self.receive()

    def read_output(self) -> str:
        """Return the last `MAX_OUTPUT_BYTES` of the subprocess's standard output and error."""
        size = os.fstat(self._output_file.fileno()).st_size
        tail = os.pread(self._output_file.fileno(), 16 * MAX_OUTPUT_BYTES, max(size - 16 * MAX_OUTPUT_BYTES, 0))
        # After a crash Python lists every extension module, which would crowd out what the user printed.
        return re.sub(rb"\nExtension modules: .*\n", b"", tail)[-MAX_OUTPUT_BYTES:].decode(errors="replace")

    def clear_output(self) -> None:
        """Discard what the subprocess has printed so far."""
        self._output_file.truncate(0)

    def stop(self) -> None:
        """Ask the supervisor to terminate the subprocess and its descendants. This is thread-safe."""
        with contextlib.suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)

    def close(self, timeout: float = 3.0) -> None:
        """Stop the subprocess, and wait up to `timeout` seconds for the supervisor to exit."""
        self.stop()
        with contextlib.suppress(OSError):
            self._control_socket.settimeout(timeout)
            while self._control_socket.recv(16):
                pass
        self._launcher.wait()
        for resource in (self._control_socket, self._channel, self._output_file):
            resource.close()
