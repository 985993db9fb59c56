"""Format strings, numbers and times as plain text."""

import math
import time
from collections.abc import Mapping
from typing import Any

_TIME_UNITS = (("s", 1, 90), ("min", 60, 90), ("h", 3600, 48), ("days", 86400, math.inf))
"""Each unit's name, its length in seconds, and the count from which the next unit is used."""


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, except newline and tab, so that it cannot control a terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def format_single_line(text: str, max_length: int | None = None) -> str:
    """Escape `text`, collapse its white space, and truncate it to `max_length` characters."""
    line = " ".join((text if text.isprintable() else escape_control_characters(text)).split())
    return line if max_length is None or len(line) <= max_length else line[: max_length - 1] + "…"


def choose_precision(std: float) -> tuple[int, int]:
    """Return the decimal count, and the exponent to factor out, that show a positive `std` to two digits."""
    decimals = 1 - math.floor(math.log10(std))
    return (max(decimals, 0), 0) if -3 <= decimals <= 6 else (1, 1 - decimals)


def format_constraint(moments: Mapping[str, Any]) -> str:
    """Format the `mean` and `std` of `moments` as "mean ± std", to two digits of `std`."""
    mean, std = moments["mean"], moments["std"]
    if not std > 0:
        return f"{mean:g}"
    decimals, exponent = choose_precision(std)
    text = f"{mean / 10.0**exponent:z.{decimals}f} ± {std / 10.0**exponent:.{decimals}f}"
    return f"({text})e{exponent}" if exponent else text


def format_two_digits(number: float) -> str:
    """Round `number` to two significant digits, with thousands separators."""
    return f"{float(f'{number:.2g}'):,.10g}"


def choose_time_unit(seconds: float) -> tuple[str, int]:
    """Return the name of the unit for a duration of `seconds`, and the unit's length in seconds."""
    return next((unit, length) for unit, length, max_count in _TIME_UNITS if seconds < length * max_count)


def format_duration(seconds: float) -> str:
    """Format a duration of `seconds` to two digits, with its unit."""
    if seconds < 0.95:
        return f"{format_two_digits(seconds * 1000)} ms"
    unit, length = choose_time_unit(seconds)
    return f"{format_two_digits(seconds / length)} {unit}"


def format_timestamp(timestamp: float) -> str:
    """Format `timestamp`, a Unix time in seconds, in the local time zone."""
    return time.strftime("%-d %b %Y, %H:%M %Z", time.localtime(timestamp))
