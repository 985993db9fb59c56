"""Retry the reads and writes of a backend. Each write is idempotent and fenced, so any number of retries is safe."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable

logger = logging.getLogger("lensloop")

MIN_ATTEMPTS = 4
INITIAL_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 1.0
"""Far below the lease's timeout, so that the heartbeat resumes as soon as the storage does."""
PERSISTENT_ERROR_SECONDS = 60.0
"""An error that is not known to be transient, such as a denied permission, is retried for at most this long."""
WARNING_DELAY_SECONDS = 5.0
WARNING_INTERVAL_SECONDS = 600.0


class AttemptError(Exception):
    """One attempt failed.

    Args:
        error: What to raise if no other attempt follows.
        cause: The location and the reason, for the warning.
        is_transient: Whether the cause can end while this process runs, as a full disk or a network outage can.
    """

    def __init__(self, error: Exception, cause: str, *, is_transient: bool) -> None:
        super().__init__(cause)
        self.error, self.is_transient = error, is_transient


class RetryPolicy:
    """Makes `MIN_ATTEMPTS` attempts of an operation, and more while `should_retry` allows. Threads may share it.

    Args:
        timeout: Seconds for which `should_retry` allows retries, until it is replaced.
    """

    def __init__(self, timeout: float = 0.0) -> None:
        self.should_retry: Callable[[float], bool] = lambda elapsed: elapsed < timeout
        """Takes the seconds since the operation's first attempt."""
        self._next_warning_time = 0.0
        self._warning_lock = threading.Lock()
        self._rng = random.Random()  # The global generator belongs to the user's program.

    def run_operation[Result](self, operation: Callable[[int], Result]) -> Result:
        """Return the result of the first attempt that raises no `AttemptError`, or raise the last one's `error`.

        Args:
            operation: Takes the index of the attempt.
        """
        start_time, backoff = time.monotonic(), INITIAL_BACKOFF_SECONDS
        for attempt in itertools.count():
            try:
                return operation(attempt)
            except AttemptError as failure:
                elapsed = time.monotonic() - start_time
                may_recover = failure.is_transient or elapsed < PERSISTENT_ERROR_SECONDS
                if attempt + 1 >= MIN_ATTEMPTS and not (may_recover and self.should_retry(elapsed)):
                    raise failure.error from None
                if elapsed >= WARNING_DELAY_SECONDS:
                    self._log_warning(failure)
            time.sleep(backoff * self._rng.uniform(0.5, 1))
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
        raise AssertionError("unreachable")

    def _log_warning(self, failure: AttemptError) -> None:
        with self._warning_lock:
            if (now := time.monotonic()) >= self._next_warning_time:
                self._next_warning_time = now + WARNING_INTERVAL_SECONDS
                logger.warning("%s; retrying", failure)
