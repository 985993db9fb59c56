"""A whole config, and the constraints between its tables."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, Strict, model_serializer, model_validator

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.config.schema.budget import BudgetSettings
from lensloop.orchestrator.config.schema.common import MAX_SIMULATIONS, Table
from lensloop.orchestrator.config.schema.inference import AcquisitionTable, LearnerProcessSettings, ParameterEntry
from lensloop.orchestrator.config.schema.observation import ObservationSettings
from lensloop.orchestrator.config.schema.simulator import (
    DEFAULT_REDRAW_COUNT,
    BuiltInSettings,
    ExecutionSettings,
    SimulatorDeclarations,
    SimulatorTable,
    SuiteSettings,
    TaggedSimulatorTable,
)
from lensloop.orchestrator.errors import format_suggestion
from lensloop.simulators.parameters import (
    COSMOLOGY_RANGES,
    EXTENSION_RANGES,
    SPECTRUM_NAMES,
    list_kernel_names,
    list_redshift_shift_names,
    list_shear_bias_names,
)
from lensloop.simulators.settings import MAX_BINS, RenderSettings, SummarySettings, SurveySettings


class _ExternalTables(Table):
    """Validates a `[simulator]` that runs nothing, so that an error names its key in full."""

    simulator: SimulatorDeclarations


class Config(Table):
    """A whole config. Paths stay as they were written."""

    seed: Annotated[int, Strict(), Field(ge=0, lt=2**31)] = 0
    blind: Annotated[bool, Strict()] = False
    parameters: dict[str, ParameterEntry]
    simulator: TaggedSimulatorTable | None = None
    cheap_simulator: TaggedSimulatorTable | None = None
    survey: SurveySettings | None = None
    summaries: SummarySettings | None = None
    observation: ObservationSettings | None = None
    budget: BudgetSettings | None = None
    learner: LearnerProcessSettings = LearnerProcessSettings()
    acquisition: AcquisitionTable = AcquisitionTable()
    _external_simulator: SimulatorDeclarations | None = None
    """A `[simulator]` that holds only declarations, for simulations that lensloop does not run."""

    @model_validator(mode="wrap")
    @classmethod
    def _parse_external_simulator(cls, tables: Any, validate: Callable[[Any], Self]) -> Self:
        table = tables.get("simulator") if isinstance(tables, Mapping) else None
        if not (isinstance(table, Mapping) and table and table.keys() <= SimulatorDeclarations.model_fields.keys()):
            return validate(tables)
        config = validate({**tables, "simulator": None})
        config._external_simulator = _ExternalTables.model_validate({"simulator": table}).simulator
        return config

    @model_serializer(mode="wrap")
    def _dump_external_simulator(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        tables = dump(self)
        if self._external_simulator and "simulator" in tables:
            tables["simulator"] = self._external_simulator.model_dump()
        return tables

    @cached_property
    def space(self) -> ParameterSpace:
        space = ParameterSpace(self.parameters)
        if not any(isinstance(table, BuiltInSettings) for table in self.simulators.values()):
            return space
        # A built-in model rejects names that it does not know.
        bin_names = list_shear_bias_names(MAX_BINS) + list_redshift_shift_names(MAX_BINS)
        model_names = {"s_8", *COSMOLOGY_RANGES, *EXTENSION_RANGES, *bin_names}
        return replace(space, report_only=frozenset(space.expressions.keys() - model_names))

    @property
    def uses_network(self) -> bool:
        return self.summaries is not None and self.summaries.uses_network

    @property
    def declarations(self) -> SimulatorDeclarations:
        return self.simulator or self._external_simulator or SimulatorDeclarations()

    @property
    def uses_matched_seed(self) -> bool:
        """Cheap simulations give the shape of the mean already, and the map network needs independent skies."""
        return self.declarations.matched_seeds and not self.cheap_simulator and not self.uses_network

    @property
    def redraw_count(self) -> int:
        """The number of kept maps that get more fast draws after each round, on the driver's machine."""
        table = self.simulator
        # The map network pairs each realisation with a noisy map, which a further draw would lack.
        if not (table and table.keep_maps and self.space.fast) or self.uses_network:
            return 0
        # Slurm's driver may run on a login node.
        return (0 if table.slurm else DEFAULT_REDRAW_COUNT) if table.redraws is None else table.redraws

    @property
    def fast_derived(self) -> tuple[str, ...]:
        """The derived parameters that the simulator receives, and that depend on a fast one."""
        space = self.space
        names = [name for name in space.expressions if name not in space.report_only]
        return tuple(name for name in names if space.derived.inputs[name].intersection(space.fast))

    @property
    def cheap_ratio(self) -> int:
        return self.budget.cheap_ratio if self.budget and self.cheap_simulator else 0

    @property
    def simulators(self) -> dict[str, SimulatorTable]:
        """The simulators' tables by key."""
        return {key: table for key in ("simulator", "cheap_simulator") if (table := getattr(self, key))}

    @model_validator(mode="after")
    def _check_cheap_simulator(self) -> Self:
        if not (cheap := self.cheap_simulator):
            return self
        if not self.simulator:
            raise ValueError("cheap_simulator helps an expensive one; add the table simulator")
        if isinstance(cheap, SuiteSettings) or isinstance(self.simulator, SuiteSettings):
            raise ValueError("suite has fixed points, which cannot be shared with cheap_simulator; remove one of them")
        if self.acquisition.candidates:
            raise ValueError("acquisition.candidates cannot be shared with cheap_simulator; remove one of them")
        for key in ExecutionSettings.model_fields:
            if getattr(cheap, key) != type(cheap).model_fields[key].default:
                raise ValueError(f"cheap_simulator.{key}: both simulators share their workers; set simulator.{key}")
        if isinstance(cheap, RenderSettings) and not isinstance(self.simulator, RenderSettings):
            raise ValueError("cheap_simulator makes maps, which need a survey; set simulator.model or simulator.output")
        if self.uses_network and not isinstance(cheap, RenderSettings):
            raise ValueError('the summary "cnn" needs maps from both simulators; set cheap_simulator.model')
        if self.budget and (row_count := self.budget.simulations * (1 + self.cheap_ratio)) > MAX_SIMULATIONS:
            raise ValueError(
                f"budget: {row_count:,} simulations with the cheap ones, and the limit is {MAX_SIMULATIONS:,}; "
                "lower cheap_ratio"
            )
        return self

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        for name in self.parameters:
            if not name or not name.isprintable() or name != name.strip():
                raise ValueError(
                    f"parameters: {name!r} is not a valid name; use printable characters, with no space at an end"
                )
        ParameterSpace(self.parameters)
        if isinstance(self.simulator, SuiteSettings) and self.acquisition.candidates:
            raise ValueError("acquisition.candidates conflicts with simulator.suite, whose rows are those; remove it")
        if isinstance(self.simulator, RenderSettings):
            if not self.survey:
                raise ValueError("survey is missing; a simulator with model or output needs that table")
        elif self.survey or self.summaries or (self.observation and self.observation.shear):
            key = "survey" if self.survey else "summaries" if self.summaries else "observation.shear"
            raise ValueError(f"{key} needs a simulator of maps; remove it, or set simulator.model or simulator.output")
        elif self.observation and self.observation.catalogue:
            raise ValueError("observation.catalogue needs a simulator of maps; set simulator.model or simulator.output")
        if self.uses_network and self.observation and self.observation.vector:
            raise ValueError('the summary "cnn" needs a map, and observation.vector has none; give shear or catalogue')
        if self.observation and self.observation.mock is not None and not self.simulator:
            raise ValueError("observation.mock needs a simulator; add that table, or give observation.vector")
        return self

    @model_validator(mode="after")
    def _check_learner(self) -> Self:
        for name in self.learner.parameters_of_interest:
            if name not in self.space.reported:
                raise ValueError(
                    f"learner.parameters_of_interest: {name} is not an inferred or derived parameter; "
                    f"{format_suggestion(name, list(self.space.reported))}"
                )
        return self

    @model_validator(mode="after")
    def _check_fast_parameters(self) -> Self:
        for key, table in self.simulators.items() if self.space.fast else ():
            prefix = f"parameters.{self.space.fast[0]} has fast = true"
            if isinstance(table, RenderSettings):
                if derived := set(self.fast_derived) & {*list_kernel_names(MAX_BINS), *SPECTRUM_NAMES}:
                    raise ValueError(
                        f"parameters.{min(derived)} is derived from a fast parameter, so the simulation cannot be "
                        "prepared for its range; give it a prior of its own, or remove fast"
                    )
            elif not table.summarise:
                raise ValueError(
                    f'{prefix}, which needs a fast stage; add {key}.summarise = "FILE.py:FUNCTION", or remove fast'
                )
        return self
