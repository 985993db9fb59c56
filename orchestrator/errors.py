"""The orchestrator's exceptions, their exit statuses, and helpers for their messages."""

import difflib
import signal
from collections.abc import Iterable

from lensloop.learners.errors import LearnerError
from lensloop.simulators.errors import SimulatorError
from lensloop.storage.errors import StoreError, WriteError


class InputError(ValueError):
    """Invalid input. The message gives the key, the value received, the value expected and a remedy."""


class RunError(RuntimeError):
    """A run cannot continue. What it has committed is intact."""


class SignalInterrupt(KeyboardInterrupt):
    """A signal stopped a run, after it had committed what it had received.

    Args:
        signal_number: The signal.
        location: The run's store.
    """

    def __init__(self, signal_number: int, location: str) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}; continue with `lensloop resume {location}`")
        self.signal_number = signal_number


class StopRequested(KeyboardInterrupt):
    """`lensloop stop` has cancelled a run's batch jobs, and so ends its driver."""

    signal_number = signal.SIGTERM

    def __str__(self) -> str:
        return "stopped by `lensloop stop`; continue with `lensloop resume`"


BAD_INPUT = (InputError, LearnerError, SimulatorError, StoreError)
"""These exit with status 2."""
FAILED_RUN = (RunError, WriteError)
"""These exit with status 1."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the closest valid name, ignoring case, or else all valid names.

    Args:
        name: The name that was received.
        known_names: The valid names.
    """
    known_names = list(known_names)
    by_folded_name = {known.casefold(): known for known in known_names}
    matches = difflib.get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=0.5)
    return f"did you mean {by_folded_name[matches[0]]}?" if matches else f"expected one of {', '.join(known_names)}"
