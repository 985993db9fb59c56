"""The remote side of a subprocess proxy: a server for one object, under a supervisor that cleans up after it.

The supervisor watches a socket whose other end only the owner holds. However the owner dies, that socket closes, and
the supervisor terminates every descendant and removes the scratch directory. It is a separate process because a user's
code can hold the GIL or crash, and it is detached because Ray kills an actor's direct children before they clean up.
"""

import contextlib
import ctypes
import faulthandler
import os
import select
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def main(control_fd: int, channel: int, scratch: str, grace: float) -> None:
    """Detach, fork the server, and supervise it.

    Args:
        control_fd: The socket whose closure means that the owner has gone. The server's exit code is written to it.
        channel: The file descriptor for requests and replies.
        scratch: The directory to remove on exit.
        grace: Seconds between SIGTERM and SIGKILL.
    """
    if os.fork():
        os._exit(0)
    _call_prctl(_SET_CHILD_SUBREAPER, 1)  # Orphans are reparented here, even if they left the session.
    if (server := os.fork()) == 0:
        os.close(control_fd)
        os.setpgid(0, 0)
        _call_prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.set_inheritable(channel, False)
        _serve_requests(Connection(channel))
        return
    os.close(channel)
    try:
        _wait_for_shutdown(server, control_fd)
    finally:
        _terminate_descendants(server, grace)
        shutil.rmtree(scratch, ignore_errors=True)


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _serve_requests(channel: Connection) -> None:
    """The first message builds an object, and each later one calls a method of it."""
    faulthandler.enable(all_threads=False, c_stack=False)
    instance: Any = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            target, arguments = channel.recv()
            value, raised_error = None, None
            try:
                if isinstance(target, str):
                    value = getattr(instance, target)(*arguments)
                else:
                    instance = target(*arguments)
            except Exception as error:
                raised_error = _make_picklable_error(error)
            del arguments
            channel.send((value, raised_error))


def _make_picklable_error(error: Exception) -> Exception:
    """lensloop's own errors are kept. The owner may be unable to unpickle any other, so those become text."""
    if type(error).__module__.startswith("lensloop."):
        return error
    frames = error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__package__")).startswith("lensloop."):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return ChildProcessError(f"{type(error).__name__}: {error}".removesuffix(": "))


def _wait_for_shutdown(server: int, control_fd: int) -> None:
    """Return when the server exits, the owner closes `control_fd`, or a terminating signal arrives."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    while True:
        while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
            if wait_result[0] == server:
                with contextlib.suppress(OSError):
                    os.write(control_fd, str(os.waitstatus_to_exitcode(wait_result[1])).encode())
                return
        if control_fd in select.select([control_fd, wakeup_reader], [], [])[0] or set(os.read(wakeup_reader, 512)) != {
            signal.SIGCHLD
        }:
            return


def _terminate_descendants(server: int, grace: float) -> None:
    """SIGTERM first, so that launchers such as mpirun can end their remote parts; SIGKILL after `grace` seconds."""

    def signal_descendants(signal_number: int) -> None:
        import psutil

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)

    def has_children() -> bool:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    if has_children():
        signal_descendants(signal.SIGTERM)
    start = time.monotonic()
    while has_children() and (elapsed := time.monotonic() - start) < grace + 5:
        if elapsed > grace:
            signal_descendants(signal.SIGKILL)
        time.sleep(0.02)
    if sys.platform != "linux":  # With no subreaper, orphans are known only by their group.
        with contextlib.suppress(OSError):
            os.killpg(server, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
