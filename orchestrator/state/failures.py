"""Group failed simulations by their messages."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# An exit status or a signal number identifies the kind of failure, so it stays in the key.
_NUMBER = re.compile(r"(?<!status )(?<!signal )(?<![\w.])[-+]?\d[\w.+-]*")


@dataclass(frozen=True)
class FailureGroup:
    """Failed rows whose messages differ only in their numbers."""

    key: str
    rows: list[int]
    message: str
    """The last row's message."""


class FailureIndex:
    """Failed rows by the key of their message, built incrementally."""

    def __init__(self) -> None:
        self._rows: dict[str, list[int]] = {}

    def add_rows(self, rows: Iterable[int], messages: Iterable[str]) -> None:
        """Add the failed `rows`, whose `messages` are in the same order."""
        for row, message in zip(rows, messages, strict=True):
            self._rows.setdefault(_NUMBER.sub("#", message), []).append(row)

    def list_groups(self, get_message: Callable[[int], str]) -> list[FailureGroup]:
        """Return the groups, largest first. `get_message` maps a row to the message to show."""
        groups = sorted(self._rows.items(), key=lambda item: -len(item[1]))
        return [FailureGroup(key, rows, get_message(rows[-1])) for key, rows in groups]
