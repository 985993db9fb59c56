"""The files that `lensloop init` writes."""

from importlib import resources
from pathlib import Path

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location, prepare_output_path

FILE_NAMES = ("run.toml", "simulator.py")


def init(folder: Location) -> Path:
    """Write a working config and a simulator to the directory `folder`, and return the config's path."""
    for name in FILE_NAMES:
        if Path(folder, name).exists():
            raise InputError(f"{Path(folder, name)} exists, and is never overwritten; name another directory")
    for name in FILE_NAMES:
        with prepare_output_path(Path(folder, name)) as path:
            path.write_bytes(resources.files(__name__).joinpath(name).read_bytes())
    return Path(folder, FILE_NAMES[0])
