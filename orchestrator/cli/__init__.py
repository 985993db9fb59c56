"""The command line, with one module per group of commands.

A command is a function decorated with `app.command`, and takes that function's name. It imports its implementation when
called, so that `status` and `--help` start quickly. A command with a `json` flag returns its object when that is set.
"""

import contextlib
import functools
import logging
import os
import signal
import sys
from typing import NoReturn

from cyclopts import CycloptsError

from lensloop.orchestrator.cli import analysis, clusters, interpret, preparation, results, runs, suites  # noqa: F401
from lensloop.orchestrator.cli.output import run_json_command
from lensloop.orchestrator.cli.parser import app
from lensloop.orchestrator.errors import BAD_INPUT, FAILED_RUN


def main() -> None:
    """Run the command in `sys.argv`, and translate expected errors into a message and an exit status."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("lensloop: %(message)s"))
    logging.getLogger("lensloop").addHandler(handler)
    logging.getLogger("lensloop").propagate = False
    try:
        function, arguments, _ = app.parse_args(sys.argv[1:], exit_on_error=False, print_error=False)
        command = functools.partial(function, *arguments.args, **arguments.kwargs)
        if arguments.kwargs.get("json"):
            run_json_command(command)
        else:
            command()
    except CycloptsError as error:
        _exit_process(2, f"{error} See `lensloop --help`.")
    except KeyboardInterrupt as error:
        _exit_process(128 + getattr(error, "signal_number", signal.SIGINT), str(error))
    except BrokenPipeError:
        _exit_process(128 + signal.SIGPIPE)
    except BAD_INPUT as error:
        _exit_process(2, str(error))
    except FAILED_RUN as error:
        _exit_process(1, str(error))


def _exit_process(exit_status: int, message: str = "") -> NoReturn:
    """Exit without joining threads, since one may be blocked inside Ray."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    if message:
        from lensloop.orchestrator.formatting.text import escape_control_characters

        with contextlib.suppress(OSError):
            print(f"lensloop: {escape_control_characters(message)}", file=sys.stderr, flush=True)
    os._exit(exit_status)
