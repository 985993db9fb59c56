"""`[simulator]` and `[cheap_simulator]`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Strict, Tag, model_validator

from lensloop.orchestrator.config.schema.common import Count, GpuCount, PositiveNumber, Table
from lensloop.orchestrator.config.schema.slurm import SlurmSettings
from lensloop.simulators.settings import ExternalSettings, ModelSettings

SIMULATOR_KINDS = ("model", "python", "command", "suite")
"""The keys of which exactly one selects the kind of simulator."""
MAX_FAST_DRAWS = 4096
DEFAULT_REDRAW_COUNT = 16


class SimulatorDeclarations(Table):
    """The keys of `[simulator]` that apply to simulations run by hand too."""

    discrete: bool = False
    """Two seeds may give the same vector by chance."""
    failures_are_random: Annotated[bool, Strict()] = False
    """The user's declaration that failure does not depend on the data. It affects only the verdict."""
    matched_seeds: Annotated[bool, Strict()] = False
    """Several points may share one seed."""
    fast_draws: Annotated[int, Strict(), Field(ge=1, le=MAX_FAST_DRAWS)] = 32
    """Calls of the fast stage for each simulation, if any parameter is fast."""


class ExecutionSettings(SimulatorDeclarations):
    """The keys of `[simulator]` that control its execution. None of them changes a result."""

    cpus: Annotated[float, Strict(), Field(ge=0.01)] = 1
    gpus: GpuCount = 0
    memory_gb: PositiveNumber | None = None
    timeout: PositiveNumber | None = None
    """Seconds after which a simulation fails."""
    cut_off: Annotated[float, Strict(), Field(ge=2)] = 300
    """Seconds after which a worker that the driver has not polled exits."""
    seconds: Annotated[float, Strict(), Field(ge=0)] = 0
    """The expected duration of one simulation, in seconds."""
    scratch: str | None = None
    checkpoint: Annotated[bool, Strict()] = False
    """Whether each row has a directory that outlives its worker and the driver."""
    work_directory: str | None = None
    """The parent of the run's work directory; by default, that of the store."""
    slurm: SlurmSettings | None = None
    """Runs each simulation as a Slurm job instead of in a Ray actor."""
    keep_maps: bool = False
    redraws: Count | None = None
    """The number of kept maps that get more fast draws after each round."""

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        for key, amount in (("cpus", self.cpus), ("gpus", self.gpus)):
            if amount > 1 and amount % 1:
                raise ValueError(f"{key} = {amount} must be a whole number, or below 1")
        return self


class BuiltInSettings(ModelSettings, ExecutionSettings):
    """A built-in model, selected by `model`."""

    matched_seeds: Annotated[bool, Strict()] = True


class UserSimulatorSettings(ExecutionSettings):
    files: tuple[str, ...] = ()
    summarise: str | None = None
    templates: tuple[str, ...] = ()
    setup: str | None = None
    """Bash commands that prepare the simulator's environment variables."""
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str | Annotated[int, Strict()]] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _check_maps(self) -> Self:
        if isinstance(self, ExternalSettings):
            if self.summarise:
                raise ValueError("summarise conflicts with output, whose maps [summaries] summarises; remove one")
        elif self.keep_maps and not self.summarise:
            raise ValueError('keep_maps needs summarise = "FILE.py:FUNCTION", which turns the maps into a vector')
        return self


class PythonSettings(UserSimulatorSettings):
    python: str
    interpreter: str | None = None
    """The Python that runs the function; by default, lensloop's."""


class CommandSettings(UserSimulatorSettings):
    command: Annotated[tuple[str, ...], Field(min_length=1)]


class PythonMapSettings(ExternalSettings, PythonSettings):
    """A function that returns maps, selected by `python` with `output`."""


class CommandMapSettings(ExternalSettings, CommandSettings):
    """A command that writes maps, selected by `command` with `output`."""


class SuiteSettings(ExternalSettings, ExecutionSettings):
    """The maps of a finished suite, whose points are the run's candidates."""

    suite: str

    @model_validator(mode="after")
    def _check_seeds(self) -> Self:
        if self.matched_seeds:
            raise ValueError("matched_seeds has no effect on a finished suite, whose skies are fixed; remove it")
        return self


def _get_simulator_kind(table: Any) -> str | None:
    keys = table if isinstance(table, Mapping) else getattr(table, "__dict__", ())
    kinds = [kind for kind in SIMULATOR_KINDS if kind in keys]
    if len(kinds) != 1:
        return None
    return f"<{kinds[0]} maps>" if "output" in keys and kinds[0] in ("python", "command") else f"<{kinds[0]}>"


TaggedSimulatorTable = Annotated[
    Annotated[BuiltInSettings, Tag("<model>")]
    | Annotated[PythonSettings, Tag("<python>")]
    | Annotated[CommandSettings, Tag("<command>")]
    | Annotated[PythonMapSettings, Tag("<python maps>")]
    | Annotated[CommandMapSettings, Tag("<command maps>")]
    | Annotated[SuiteSettings, Tag("<suite>")],
    Discriminator(
        _get_simulator_kind,
        custom_error_type="kind",
        custom_error_message="give exactly one of model, python, command and suite",
    ),
]
type SimulatorTable = BuiltInSettings | PythonSettings | CommandSettings | SuiteSettings
