"""Parameter files whose `{NAME}` fields are filled in for each simulation."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import require_file
from lensloop.simulators.user.discovery import SourceFileSet
from lensloop.simulators.user.fields import check_fields, substitute_fields

MAX_TEMPLATE_BYTES = 2**24


def find_template_files(
    names: Iterable[str], directory: Path, parameters: Collection[str], *, has_checkpoint: bool, has_output: bool
) -> SourceFileSet:
    """Check `simulator.templates`, and return its files.

    Args:
        names: The templates' paths, relative to `directory`.
        directory: The config's directory.
        parameters: The names of the parameters that the simulator receives.
        has_checkpoint: The value of `simulator.checkpoint`.
        has_output: Whether the simulator is a command, which writes `{output}`.
    """
    normalised_names = frozenset(map(os.path.normpath, names))
    for name in sorted(normalised_names):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SimulatorError(f"{name} is not a relative path inside {directory}; move the template there")
        require_file(directory / name)
        if (size := (directory / name).stat().st_size) > MAX_TEMPLATE_BYTES:
            raise SimulatorError(f"{name} has {size:,} bytes; expected a text file of at most {MAX_TEMPLATE_BYTES:,}")
        try:
            text = read_template(directory / name)
            check_fields(text, parameters, has_checkpoint=has_checkpoint, has_output=has_output)
        except SimulatorError as error:
            raise SimulatorError(f"{name}: {error}") from None
        if substitute_fields(text, dict.fromkeys([*parameters, "seed", "output", "checkpoint", "folder"], "")) == text:
            raise SimulatorError(f"{name} has no field, such as {{seed}}; add one, or list it in simulator.files")
    return SourceFileSet(required=normalised_names, bundled=normalised_names)


def read_template(path: Path) -> str:
    """Return the text of the file `path`, in a form that keeps its line endings and any bytes that are not UTF-8."""
    return path.read_bytes().decode(errors="surrogateescape")


class Templates:
    """Holds the templates' text, since rendering overwrites their files in the workspace."""

    def __init__(self, names: Iterable[str], directory: Path) -> None:
        """Read the templates `names` from `directory`, the workspace's replica of the config's directory."""
        self._directory = directory
        self._texts = {name: read_template(directory / name) for name in map(os.path.normpath, names)}
        for name in self._texts:
            if not (directory / name).parent.resolve().is_relative_to(directory):
                raise SimulatorError(f"the template {name} is in a directory that workers share; move it")

    def render_files(self, fields: Mapping[str, str], working_directory: Path | None = None) -> None:
        """Replace each template in the workspace by its filled-in text.

        Args:
            fields: Text by field name.
            working_directory: A command's working directory, which gets a copy of each file.
        """
        for name, text in self._texts.items():
            path = self._directory / name
            mode = path.stat().st_mode
            path.unlink()  # It may be a link to the user's file.
            path.write_bytes(
                substitute_fields(text, {**fields, "folder": str(self._directory)}).encode(errors="surrogateescape")
            )
            path.chmod(mode)
            if working_directory:
                (working_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, working_directory / name)
