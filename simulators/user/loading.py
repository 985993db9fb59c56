"""Load a user's function or command, with its environment and its templates."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from lensloop.simulators.user.command import CommandSimulator
from lensloop.simulators.user.environment import override_environment, resolve_environment
from lensloop.simulators.user.fields import build_fields
from lensloop.simulators.user.interpreter import InterpreterSimulator
from lensloop.simulators.user.templates import Templates


def load_user_simulator(
    table: Mapping[str, Any],
    file_names: Collection[str],
    directory: Path,
    scratch: Path,
    load_function: Callable[[str], Callable[..., Any]],
    trace_reads: Callable[[], contextlib.AbstractContextManager[None]],
) -> Callable[[dict[str, float], int], Any]:
    """Return the simulator of a table that has the key `python` or `command`.

    Args:
        table: `[simulator]` or `[cheap_simulator]`, with its defaults.
        file_names: The simulator's known files, relative to `directory`.
        directory: The workspace's replica of the config's directory.
        scratch: The directory for temporary files.
        load_function: Imports `FILE.py:FUNCTION` in this process.
        trace_reads: Records the files that a block reads as this simulator's dependencies.
    """
    with trace_reads():
        environment = resolve_environment(table["setup"], table["environment"], scratch)
        templates = Templates(table["templates"], directory)
    simulator: Callable[..., Any]
    with override_environment(environment):
        if "command" in table:
            simulator = CommandSimulator(table["command"], file_names, directory, scratch, templates, "output" in table)
        elif table["interpreter"]:
            simulator = InterpreterSimulator(table["interpreter"], table["python"], directory, scratch)
        else:
            simulator = load_function(table["python"])
    if not (environment or table["templates"]):
        return simulator

    def simulate(params: dict[str, float], seed: int) -> Any:
        with override_environment(environment):
            if "command" not in table:
                templates.render_files(build_fields(params, seed))
            return simulator(params, seed)

    return simulate
