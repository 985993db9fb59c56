"""The terminal monitor's polling loops: a full-screen display for a terminal, and log lines for a file or pipe."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lensloop.learners.checks.verdict import list_notes
from lensloop.orchestrator.formatting.status_text import format_verdict_lines
from lensloop.orchestrator.formatting.text import format_constraint, format_single_line
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.terminal.screen import render_screen

POLL_SECONDS = 1.0
PROGRESS_LOG_SECONDS = 30.0
"""The minimum interval between log lines that report only progress."""


def run_terminal_monitor(view: RunViewModel) -> None:
    """Follow `view` on stdout: as a full-screen display on a terminal, and otherwise as log lines."""
    console = Console(highlight=False, markup=False, emoji=False)
    if sys.stdout.isatty() and not console.is_dumb_terminal:
        _run_screen_loop(view, console)
    else:
        _run_log_loop(view)


def _run_screen_loop(view: RunViewModel, console: Console) -> None:
    """Redraw until q is pressed. The loop outlives the run, which may be resumed."""
    previous_frame = None
    with _open_keyboard() as read_keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            if (frame := (console.size, render_screen(view, *console.size))) != previous_frame:
                live.update(Text("\n", no_wrap=True).join(frame[1]), refresh=True)
                previous_frame = frame
            if "q" in read_keys(POLL_SECONDS).lower():
                return
            view.poll()


@contextlib.contextmanager
def _open_keyboard() -> Iterator[Callable[[float], str]]:
    """Put stdin in cbreak mode, and yield a function that reads keys with a timeout in seconds. EOF reads as q."""
    descriptors = [sys.stdin.fileno()] if sys.stdin.isatty() else []

    def read_keys(timeout: float) -> str:
        ready = select.select(descriptors, [], [], timeout)[0]
        return (os.read(ready[0], 64).decode(errors="replace") or "q") if ready else ""

    with contextlib.ExitStack() as stack:
        for descriptor in descriptors:
            stack.callback(termios.tcsetattr, descriptor, termios.TCSADRAIN, tty.setcbreak(descriptor))
        yield read_keys


def _run_log_loop(view: RunViewModel) -> None:
    """Print a line for each round, each new failure group and each state change, until the run stops."""
    logged_keys: set[int | str] = set()
    last_status, last_count, last_time = None, 0, 0.0

    def log_once(key: int | str, line: str) -> None:
        if key not in logged_keys:
            _print_log_line(line)
            logged_keys.add(key)

    while True:
        for index in view.fits:
            if index not in logged_keys:
                log_once(index, _format_round(view, index))
        for group in view.poller.list_failure_groups():
            log_once(group.key, f"{len(group.rows):,} failed, as row {group.rows[-1]} did: {group.message}")
        if view.read_error:
            log_once(view.read_error, view.read_error)
        status, count = (view.state, view.latest_round), view.stats.finished_count
        if status != last_status or (count != last_count and time.monotonic() - last_time > PROGRESS_LOG_SECONDS):
            progress = f"{text.format_progress(view)} simulations {text.format_remaining_time(view)}".strip()
            details = "; ".join([progress, *text.list_throughput_details(view)])
            _print_log_line(f"{view.state.capitalize()}, {text.format_activity(view)}: {details}")
            last_status, last_count, last_time = status, count, time.monotonic()
        if view.state != "running":
            notes = list_notes(fit.checks.json) if (fit := view.fits.get(view.latest_round)) else []
            notices = filter(None, (view.poller.run_error, text.format_resume_hint(view)))
            for line in (*notices, *notes, *format_verdict_lines(view.verdict.reasons)):
                _print_log_line(line)
            return
        time.sleep(POLL_SECONDS)
        view.poll()


def _format_round(view: RunViewModel, index: int) -> str:
    checks, result = view.fits[index].checks, "blind"
    if not view.reader.is_blind:
        constraints = view.reader.get_constraints(index)
        result = ", ".join(f"{name} = {format_constraint(constraints[name])}" for name in view.parameters.names)
    verdicts = ", ".join(f"{check.name.lower()} {check.outcome}" for check in text.summarise_checks(view, index))
    convergence = f"error {checks.error:.2f}σ, {text.format_convergence_forecast(view, index)}"
    return f"Round {index}, {checks.simulation_count:,} simulations: {result}; {verdicts}; {convergence}"


def _print_log_line(line: str) -> None:
    print(time.strftime("%F %T"), format_single_line(line), flush=True)
