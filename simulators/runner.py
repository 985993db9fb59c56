"""Load and run a config's simulator, of any kind, in a worker's subprocess."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from lensloop.simulators.fast_stage import FastDraw, build_fast_draws
from lensloop.simulators.result_digest import compute_result_digest
from lensloop.simulators.user.checkpoints import use_checkpoint_directory
from lensloop.simulators.user.function import load_function
from lensloop.simulators.user.loading import load_user_simulator
from lensloop.simulators.user.results import join_summaries, validate_maps, validate_summary
from lensloop.simulators.user.sandbox import Sandbox
from lensloop.simulators.user.sources import Dependencies, Sources
from lensloop.simulators.user.suite import SuiteSimulator

if TYPE_CHECKING:
    from lensloop.simulators.lensing import SurveySimulator

type Maps = dict[str, np.ndarray]
type FunctionLoader = Callable[[str], Callable[..., Any]]


@dataclass(frozen=True)
class SimulatorSpec:
    """All that a worker needs. It is plain data, so that actors and users' simulators load no more than NumPy."""

    table: dict[str, Any]
    """`[simulator]`, with its defaults."""
    summaries: dict[str, Any]
    survey: dict[str, np.ndarray]
    sources: Sources
    cheap: dict[str, Any] | None = None
    """`[cheap_simulator]`, with its defaults."""
    config_name: str = ""
    """The config's file name. It is no dependency even if a simulator reads it, since its keys are compared."""
    work_directory: Path | None = None
    """Holds the rows' checkpoint directories. With None, they last only as long as the worker's subprocess."""
    fast_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest value of each fast parameter."""
    fast_derived: tuple[str, ...] = ()
    """The derived parameters that depend on a fast one."""
    suite: dict[str, Any] = field(default_factory=dict)
    """The arguments of `SuiteSimulator`, for `simulator.suite`."""

    @property
    def cheap_spec(self) -> Self:
        assert self.cheap
        return replace(self, table=self.cheap, cheap=None)

    def with_snapshot(self, *, is_local: bool) -> Self:
        """Return a copy that holds the simulator's small files; `is_local` if all workers run on this machine."""
        return replace(self, sources=self.sources.with_snapshot(is_local=is_local))


class Simulator(Protocol):
    def __call__(self, params: dict[str, float], seed: int, /) -> Any:
        """Return the data vector, or the maps, for the parameter values `params` and the random `seed`."""


@dataclass(frozen=True)
class Pipeline:
    """The stages of one simulator."""

    simulate: Simulator
    summarise: Callable[[Maps, dict[str, float], int], Any] | None = None
    """From maps to the data vector; None if `simulate` returns the vector."""
    make_network_maps: Callable[[Maps, Mapping[str, float], int], Maps] = field(default=lambda *_: {})
    """From maps to the map network's inputs, which are always kept."""
    observe: Callable[[np.ndarray], np.ndarray] | None = None
    """From observed shear to the data vector."""
    summarise_draws: Callable[[Maps, Sequence[FastDraw]], Iterable[Any]] | None = None
    """From maps, which it must not modify, to the vector or rows of each draw. By default `summarise` makes each."""
    make_draw_network_maps: Callable[[Maps, Sequence[FastDraw]], Maps] = field(default=lambda *_: {})
    """Replaces `make_network_maps` if a parameter is fast."""
    digest_names: tuple[str, ...] = ()
    """The maps that identify the slow stage's result; by default all."""


class SimulationResult(NamedTuple):
    """What one call of a simulator gives."""

    summary: np.ndarray
    """(realisation, feature)."""
    maps: Maps | None
    """Those to keep."""
    fast: np.ndarray | None
    """(realisation, fast parameter); None with no fast parameter."""
    digest: int
    """Of the slow stage's result, for a row with the matched seed; otherwise 0."""
    dependencies: Dependencies
    """Those of every call so far."""


@dataclass(frozen=True)
class LoadContext:
    """What a pipeline's factory may use."""

    directory: Path
    """The config's directory, or its replica in the workspace."""
    scratch: Path
    load_simulator: FunctionLoader
    load_summary: FunctionLoader
    trace_reads: Callable[[], contextlib.AbstractContextManager[None]]
    """Records the files that a block reads as dependencies of the simulator's stage."""


def create_survey_simulator(
    spec: SimulatorSpec, load_summary: FunctionLoader | None = None, source: Simulator | None = None
) -> SurveySimulator:
    """Create the simulator of a built-in model or of external maps.

    Args:
        spec: Its table has `model` or `output`.
        load_summary: Imports a user's summary; by default, in place.
        source: Returns the external maps. Without it, their simulator can only summarise.
    """
    # These imports load SciPy, which a user's simulator of data vectors does not need.
    from lensloop.simulators.external import ExternalSimulator
    from lensloop.simulators.lensing import LensingSimulator
    from lensloop.simulators.settings import ExternalSettings, ModelSettings, SummarySettings
    from lensloop.simulators.survey import Survey

    load_summary = load_summary or (lambda target: load_function(target, Path(spec.sources.directory)))
    survey, summaries, table = Survey.from_arrays(spec.survey), SummarySettings(**spec.summaries), spec.table
    user_summaries = {name: load_summary(name) for name in summaries.user_summaries}
    arguments = summaries, user_summaries, spec.fast_ranges, table["fast_draws"]
    if "model" in table:
        settings = ModelSettings(**{key: table[key] for key in ModelSettings.model_fields})
        return LensingSimulator(survey, settings, *arguments)
    external_settings = ExternalSettings(**{key: table[key] for key in ExternalSettings.model_fields})
    simulator = ExternalSimulator(survey, external_settings, *arguments)
    if source:
        simulator.source = source
    return simulator


def _create_survey_pipeline(spec: SimulatorSpec, context: LoadContext, source: Simulator | None = None) -> Pipeline:
    simulator = create_survey_simulator(spec, context.load_summary, source)
    return Pipeline(
        simulator.maps,
        simulator.summarise,
        simulator.make_network_maps,
        simulator.observe,
        simulator.summarise_draws,
        simulator.make_draw_network_maps,
        # The lensing kernels differ between points even if a simulator returns the same shells for both.
        ("shell_rms",) if spec.table.get("output") == "shells" else (),
    )


def _create_suite_pipeline(spec: SimulatorSpec, context: LoadContext) -> Pipeline:
    return _create_survey_pipeline(spec, context, SuiteSimulator(**spec.suite))


def _create_user_pipeline(spec: SimulatorSpec, context: LoadContext) -> Pipeline:
    simulator = load_user_simulator(
        spec.table, spec.sources.hashes, context.directory, context.scratch, context.load_simulator, context.trace_reads
    )
    if "output" in spec.table:
        return _create_survey_pipeline(spec, context, simulator)
    return Pipeline(simulator, context.load_summary(target) if (target := spec.table["summarise"]) else None)


PIPELINE_FACTORIES: dict[str, Callable[[SimulatorSpec, LoadContext], Pipeline]] = {
    "model": _create_survey_pipeline,
    "suite": _create_suite_pipeline,
    "python": _create_user_pipeline,
    "command": _create_user_pipeline,
}
"""By the key of `[simulator]` that selects each."""
_STAGES = {False: ("simulator", "summary"), True: ("cheap_simulator", "cheap_simulator")}
"""The stages under which the dependencies of `simulate` and `summarise` are recorded, by `is_cheap`."""


class SimulationRunner:
    """Loads a config's simulators once, and runs them. A user's code runs in a `Sandbox`."""

    def __init__(self, spec: SimulatorSpec, scratch: Path) -> None:
        """Load the simulators of `spec`. The directory `scratch` holds their temporary files."""
        has_user_code = spec.sources.hashes or any(
            {"python", "command"} & table.keys() for table in (spec.table, spec.cheap) if table
        )
        self._sandbox = Sandbox(spec.sources, scratch, [spec.config_name]) if has_user_code else None
        self._fast_names, self._fast_count = (*spec.fast_ranges, *spec.fast_derived), len(spec.fast_ranges)
        self._pipelines = {False: self._load_pipeline(spec, scratch, *_STAGES[False])}
        if spec.cheap:
            self._pipelines[True] = self._load_pipeline(spec.cheap_spec, scratch, *_STAGES[True])

    def run(
        self,
        params: Mapping[str, float],
        seed: int,
        keep_maps: bool,
        is_cheap: bool = False,
        fast_values: np.ndarray | None = None,
        matched_row: int | None = None,
    ) -> SimulationResult:
        """Run one simulation.

        Args:
            params: The values of the free, fixed and derived parameters.
            seed: The row's seed.
            keep_maps: Whether to return the simulator's maps beside the network's.
            is_cheap: Whether to run `[cheap_simulator]`, whose own maps are never kept.
            fast_values: (draw, name), for the spec's `fast_ranges` and then `fast_derived`. By default there is one
                draw, with the values in `params`.
            matched_row: The row, if other points have its seed.
        """
        pipeline, (simulator_stage, summary_stage) = self._pipelines[is_cheap], _STAGES[is_cheap]
        with self._isolate_call(seed, matched_row):
            with self._run_stage(simulator_stage, seed, 0):
                result = pipeline.simulate(
                    {name: params[name] for name in params if name not in self._fast_names}, seed
                )
            maps = validate_maps(result) if pipeline.summarise else {"summary": validate_summary(result)}
            digested_maps = {name: maps[name] for name in pipeline.digest_names or maps}
            digest = 0 if matched_row is None else compute_result_digest(digested_maps)
            if not pipeline.summarise:
                return SimulationResult(maps["summary"], None, None, digest, self._get_dependencies())
            # The summary may work in place, and must not change what is kept.
            kept_maps = {name: values.copy() for name, values in maps.items()} if keep_maps and not is_cheap else {}
            kept_maps |= self.make_network_maps(maps, params, seed, fast_values, is_cheap)
            summary, fast = self._run_fast_stage(pipeline, summary_stage, maps, params, seed, fast_values)
            return SimulationResult(summary, kept_maps or None, fast, digest, self._get_dependencies())

    def run_with_checkpoint(self, checkpoint: Path | None, *arguments: Any) -> SimulationResult:
        """Call `run` with `arguments` and the directory `checkpoint`."""
        with use_checkpoint_directory(checkpoint):
            return self.run(*arguments)

    def summarise(
        self,
        maps: Maps,
        params: Mapping[str, float],
        seed: int,
        fast_values: np.ndarray | None = None,
        first_draw: int = 0,
    ) -> SimulationResult:
        """Summarise a simulation's stored maps.

        Args:
            maps: The result of its slow stage.
            params: Its parameters.
            seed: Its seed.
            fast_values: As for `run`.
            first_draw: The index of the first of these draws, which sets their seeds.
        """
        with self._isolate_call(seed):
            summary, fast = self._run_fast_stage(
                self._pipelines[False], "summary", maps, params, seed, fast_values, first_draw
            )
            return SimulationResult(summary, None, fast, 0, self._get_dependencies())

    def make_network_maps(
        self,
        maps: Maps,
        params: Mapping[str, float],
        seed: int,
        fast_values: np.ndarray | None = None,
        is_cheap: bool = False,
    ) -> Maps:
        """Return the map network's inputs for `maps`. `params`, `seed`, `fast_values` and `is_cheap`: see `run`."""
        pipeline = self._pipelines[is_cheap]
        if not self._fast_names:
            return pipeline.make_network_maps(maps, params, seed)
        draws = build_fast_draws(params, seed, self._fast_names, self._get_fast_values(params, fast_values))
        return pipeline.make_draw_network_maps(maps, draws)

    def observe(self, shear: np.ndarray) -> np.ndarray:
        """Return the data vector, of shape (feature,), of the observed `shear`. It needs a survey."""
        observe = self._pipelines[False].observe
        assert observe
        return observe(shear)

    def _run_fast_stage(
        self,
        pipeline: Pipeline,
        stage: str,
        maps: Maps,
        params: Mapping[str, float],
        seed: int,
        fast_values: np.ndarray | None,
        first_draw: int = 0,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (realisation, feature) vectors of `maps`, and their (realisation, fast parameter) values."""
        summarise = pipeline.summarise
        assert summarise
        if not self._fast_names:
            with self._run_stage(stage, seed, 1):
                return validate_summary(summarise(maps, dict(params), seed)), None
        fast_values = self._get_fast_values(params, fast_values)
        draws = build_fast_draws(params, seed, self._fast_names, fast_values, first_draw)

        def summarise_each() -> Iterator[Any]:
            for draw in draws:
                if self._sandbox:
                    self._sandbox.seed_generators(draw.seed, 1)
                # The function may work in place, and must not change the maps of the next draw.
                yield summarise({name: values.copy() for name, values in maps.items()}, draw.params, draw.seed)

        with self._run_stage(stage, draws[0].seed, 1):
            results = pipeline.summarise_draws(maps, draws) if pipeline.summarise_draws else summarise_each()
            summary, counts = join_summaries(results)
        return summary, np.repeat(fast_values[:, : self._fast_count], counts, axis=0)

    def _get_fast_values(self, params: Mapping[str, float], fast_values: np.ndarray | None) -> np.ndarray:
        return np.array([[params[name] for name in self._fast_names]]) if fast_values is None else fast_values

    def _get_dependencies(self) -> Dependencies:
        return self._sandbox.dependencies if self._sandbox else {}

    def _load_pipeline(self, spec: SimulatorSpec, scratch: Path, simulator_stage: str, summary_stage: str) -> Pipeline:
        def load_for_stage(target: str, stage: str) -> Callable[..., Any]:
            assert self._sandbox
            return self._sandbox.load_function(target, stage)

        context = LoadContext(
            self._sandbox.directory if self._sandbox else Path(spec.sources.directory),
            scratch,
            lambda target: load_for_stage(target, simulator_stage),
            lambda target: load_for_stage(target, summary_stage),
            lambda: self._run_stage(simulator_stage, 0, 0),
        )
        return next(create(spec, context) for key, create in PIPELINE_FACTORIES.items() if key in spec.table)

    def _isolate_call(self, seed: int, matched_row: int | None = None) -> contextlib.AbstractContextManager[None]:
        return self._sandbox.isolate_call(seed, matched_row) if self._sandbox else contextlib.nullcontext()

    def _run_stage(self, stage: str, seed: int, stream: int) -> contextlib.AbstractContextManager[None]:
        return self._sandbox.run_stage(stage, seed, stream) if self._sandbox else contextlib.nullcontext()
