"""Detect that a program under a Python wrapper was killed from outside, whatever the wrapper makes of that."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lensloop.simulators.user.results import ExitError


class ProgramMonitor:
    """Observes the exit codes that `subprocess` and `os.system` return. It patches both, so it is for a subprocess."""

    def __init__(self) -> None:
        self._kills: list[ExitError] = []
        self._has_sent_signal = False
        for name in ("wait", "poll"):
            setattr(subprocess.Popen, name, self._observe_results(getattr(subprocess.Popen, name), int))
        os.system = self._observe_results(os.system, os.waitstatus_to_exitcode)
        sys.addaudithook(self._handle_event)

    @contextlib.contextmanager
    def detect_kills(self) -> Iterator[None]:
        """Raise `ExitError` if a program that the block ran was killed from outside.

        That holds even if the block succeeds, since it may have read a partial or stale output file.
        """
        self._kills, self._has_sent_signal = [], False
        try:
            yield
        except Exception, SystemExit:
            if not self._kills:
                raise
        if self._kills:
            raise self._kills[0]

    def _observe_results(self, function: Callable[..., Any], get_exit_code: Callable[[Any], int]) -> Any:
        @functools.wraps(function)
        def call_and_observe(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            # A wrapper that enforces its own timeout kills the program itself.
            if result and not self._has_sent_signal and (error := ExitError(get_exit_code(result))).is_from_outside:
                self._kills.append(error)
            return result

        return call_and_observe

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and arguments[1]:
            self._has_sent_signal = True
