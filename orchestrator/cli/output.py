"""Printing that several commands share."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

type JsonResult = dict[str, Any] | None
"""With `--json` a command returns its object, and `run_json_command` prints it."""


def run_json_command(command: Callable[[], JsonResult]) -> None:
    """Print the object that `command` returns, and send all other standard output to standard error.

    Args:
        command: The command, bound to its arguments.
    """
    with contextlib.ExitStack() as stack:
        stream = sys.stdout
        if stream is sys.__stdout__:
            # Descriptor 1 is never restored: C and Fortran libraries flush their buffers when the process exits.
            stream = stack.enter_context(os.fdopen(os.dup(1), "w"))
            os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            result = command()
        print(json.dumps(result), file=stream)


def print_status(snapshot: dict[str, Any]) -> None:
    """Print a run's status as text.

    Args:
        snapshot: The result of `lensloop.status`.
    """
    from lensloop.orchestrator.formatting.status_text import format_status_lines

    print("\n".join(format_status_lines(snapshot)))


def print_job_id(job_id: str, address: str) -> None:
    """Print a submitted job's id, and on standard error how to follow it.

    Args:
        job_id: The job's id.
        address: The URL of the Jobs API.
    """
    print(job_id)
    print(f"Submitted. Follow it with: lensloop logs {job_id} --address {address}", file=sys.stderr)
