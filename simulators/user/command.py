"""Command simulators: an argument list, run in a scratch directory of its own and never through a shell."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.text import read_text_table
from lensloop.simulators.user.discovery import SourceFileSet, find_script_files, is_file
from lensloop.simulators.user.fields import build_fields, check_fields, substitute_fields
from lensloop.simulators.user.results import ExitError, ResultError, UnfinishedError
from lensloop.simulators.user.templates import Templates


def check_command(command: Sequence[str], parameters: Collection[str], *, has_checkpoint: bool = False) -> None:
    """Raise `SimulatorError` if a command has a field that would get no value.

    Args:
        command: The argument list.
        parameters: The names of the parameters that the simulator receives.
        has_checkpoint: The value of `simulator.checkpoint`.
    """
    for argument in command:
        check_fields(argument, parameters, has_checkpoint=has_checkpoint)


def require_output_field(texts: Iterable[str]) -> None:
    """Raise `SimulatorError` unless one of `texts`, a command's arguments and templates, holds `{output}`."""
    if not any("{output}" in text for text in texts):
        raise SimulatorError('no argument holds "{output}", the file that the command must write; add it')


def find_command_files(command: Sequence[str], directory: Path, *, runs_here: bool) -> SourceFileSet:
    """Find the files that a command's arguments name.

    Args:
        command: The argument list.
        directory: The config's directory.
        runs_here: Whether a program outside `directory` must exist on this machine.
    """
    program = command[0].removeprefix("{folder}/")
    if is_file(directory / program):
        if not os.access(directory / program, os.X_OK):
            raise SimulatorError(
                f"{directory / program} is not executable; run chmod +x on it, or name its interpreter"
            )
    elif ("/" in program and not Path(program).is_absolute()) or (runs_here and not shutil.which(program)):
        hint = "give each argument as an item of its own" if " " in program else "correct the path"
        raise SimulatorError(f"the program {program!r} is neither in {directory} nor on PATH; {hint}")
    file_set = SourceFileSet()
    for argument in command:
        name = _split_option(argument)[1]
        # An empty file is an output that the command has yet to write.
        if is_file(directory / name) and (directory / name).stat().st_size:
            file_set |= find_script_files(directory, name if Path(name).is_absolute() else os.path.normpath(name))
    return file_set


class CommandSimulator:
    """Runs a command for each point. The command inherits this process's standard output and error."""

    def __init__(
        self,
        command: Sequence[str],
        file_names: Collection[str],
        directory: Path,
        scratch: Path,
        templates: Templates,
        writes_maps: bool = False,
    ) -> None:
        """Check that the program exists.

        Args:
            command: The argument list.
            file_names: The arguments that name files, relative to `directory`.
            directory: The workspace's replica of the config's directory.
            scratch: The parent of each call's working directory.
            templates: The files to fill in before each call.
            writes_maps: Whether `{output}` is a file or directory of maps. A call then returns its path, which stays
                valid until the next call.
        """
        self._templates, self._writes_maps = templates, writes_maps
        self._cleanup = contextlib.ExitStack()
        self._command, self._file_names, self._directory, self._scratch = command, file_names, directory, scratch
        if not shutil.which(program := self._format_arguments({})[0]):
            raise SimulatorError(f"the program {program!r} is not on this node, or is not executable")

    def __call__(self, params: Mapping[str, float], seed: int) -> np.ndarray | Path:
        self._cleanup.close()
        temporary_directory = tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)
        working_directory = Path(self._cleanup.enter_context(temporary_directory))
        if self._writes_maps:
            return self._run_command(params, seed, working_directory / "output")
        with self._cleanup:
            output_path = self._run_command(params, seed, working_directory / "output.txt")
            # The program exited with 0, so a last line without a newline is complete.
            with output_path.open("ab") as file:
                file.write(b"\n")
            try:
                values = read_text_table(output_path).values
            except SimulatorError as error:
                raise ResultError(str(error).replace(str(output_path), "the command's {output} file")) from None
            return values.T if values.shape[1] == 1 else values

    def _run_command(self, params: Mapping[str, float], seed: int, output_path: Path) -> Path:
        """Run the command in the directory of `output_path`, and return the path that it has written."""
        fields = build_fields(params, seed) | {"output": str(output_path)}
        self._templates.render_files(fields, output_path.parent)
        arguments = self._format_arguments(fields)
        if exit_code := subprocess.run(arguments, cwd=output_path.parent, stdin=subprocess.DEVNULL).returncode:
            raise ExitError(exit_code)
        if self._writes_maps:
            # NumPy appends its own suffix.
            output_path = next(filter(Path.exists, map(output_path.with_suffix, (".npy", ".npz"))), output_path)
        if output_path.is_file() or (self._writes_maps and output_path.is_dir()):
            return output_path
        if "checkpoint" in fields and any(Path(fields["checkpoint"]).iterdir()):
            raise UnfinishedError("the command exited with a checkpoint, and wrote no {output} file")
        raise ResultError("the command wrote no {output} file")

    def _format_arguments(self, fields: Mapping[str, str]) -> list[str]:
        fields = {**fields, "folder": str(self._directory)}
        arguments = []
        for argument in self._command:
            option, name = _split_option(argument)
            if os.path.normpath(name) in self._file_names:
                arguments.append(option + str(self._directory / name))  # The command runs in another directory.
            else:
                arguments.append(substitute_fields(argument, fields))
        return arguments


def _split_option(argument: str) -> tuple[str, str]:
    """Split `argument` into its `--option=` prefix, if any, and the rest, which may name a file."""
    option = match[0] if (match := re.match(r"-[\w-]+=", argument)) else ""
    return option, argument.removeprefix(option).removeprefix("{folder}/")
