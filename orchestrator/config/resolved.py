"""A config with everything that it names read and validated, as a store keeps it and a job receives it."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lensloop.learners.data.batches import compute_min_simulation_count
from lensloop.learners.data.features import select_features
from lensloop.learners.records import LabelledArray, Task
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.schema.root import Config
from lensloop.orchestrator.config.seeds import generate_matched_seed
from lensloop.orchestrator.errors import BAD_INPUT, InputError, format_suggestion
from lensloop.simulators.runner import SimulatorSpec
from lensloop.simulators.settings import RenderSettings
from lensloop.simulators.user.sandbox.in_memory import require_function
from lensloop.simulators.user.sources import Sources
from lensloop.simulators.versions import list_model_versions

MAX_FEATURES = 5000
"""The learner factorises their covariance, at a cost that grows as the cube of this."""
_LIBRARIES = ("lensloop", "numpy", "scipy", "jax", "flowjax", "numpyro", "optuna", "pyccl", "camb", "ray", "zarr")


def get_installed_versions() -> dict[str, str]:
    """Return the versions of Python, the libraries and the built-in models, by name."""
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version()} | libraries | list_model_versions()


@dataclass(frozen=True)
class ResolvedConfig:
    """Immutable. `config_loading` creates it, and `record` converts it to and from a store's record."""

    config: Config
    path: str
    text: str
    sources: Sources
    summary_files: tuple[str, ...] = ()
    """The required sources that only the summaries need."""
    cheap_files: tuple[str, ...] = ()
    """The required sources that only the cheap simulator needs."""
    survey: dict[str, LabelledArray] = field(default_factory=dict)
    observed: np.ndarray | None = None
    """None until a mock has been simulated."""
    feature_names: tuple[str, ...] | None = None
    versions: dict[str, str] = field(default_factory=get_installed_versions)
    memory_gb: float | None = None
    """The estimated memory of one simulation of a built-in model, in GB."""
    observed_map: np.ndarray | None = None
    """The observation as the map network sees it."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Metadata of the observed shear: how its catalogue was read, and which conventions were verified."""
    shear: np.ndarray | None = None
    """The observed shear. A store does not keep it."""
    covariance: np.ndarray | None = None
    """The content of `learner.covariance`, (feature, feature)."""
    candidates: np.ndarray | None = None
    """The rows of `acquisition.candidates` inside the prior, as rows of `theta`: (candidate, parameter)."""
    suite: dict[str, Any] = field(default_factory=dict)
    """The points and paths of `simulator.suite`, as `read_suite_table` returns them."""

    def __post_init__(self) -> None:
        feature_count = len(self.observed) if self.observed is not None else len(self.feature_names or ())
        if feature_count > MAX_FEATURES:
            raise InputError(f"the data vector has {feature_count} features, and the limit is {MAX_FEATURES}; bin them")
        if self.covariance is not None and feature_count not in (0, len(self.covariance)):
            raise InputError(
                f"learner.covariance: {self.config.learner.covariance} is for {len(self.covariance)} features, but the "
                f"data vector has {feature_count}; give one row and one column for each of its values, in its order"
            )
        if self.feature_names and len(self.feature_names) != feature_count:
            raise InputError(
                f"observation.feature_names has {len(self.feature_names)} names; expected {feature_count}, "
                "one for each value of the observation"
            )
        self.feature_indices  # noqa: B018  (raises for an invalid selector)

    @cached_property
    def feature_indices(self) -> np.ndarray | None:
        """The features that `learner.features` selects. None if it is not set, or the vector's length is unknown."""
        feature_count = len(self.observed) if self.observed is not None else len(self.feature_names or ())
        if not (self.config.learner.features and feature_count):
            return None
        with prefix_errors("learner.features"):
            return select_features(self.config.learner.features, feature_count, self.feature_names)

    @property
    def question(self) -> str:
        """A digest of everything that a posterior depends on, except the simulations."""
        tables = self.config.model_dump(
            mode="json",
            include={"seed", "parameters", "learner"},
            exclude={"learner": {"cpus", "gpus", "covariance"}},
            exclude_defaults=True,
        )
        for name in self.config.space.latex:  # A label affects no fit.
            del tables["parameters"][name]["latex"]
            if not tables["parameters"][name]:
                del tables["parameters"][name]
        if self.feature_indices is not None:  # The same patterns select other features once the names change.
            tables["learner"]["features"] = self.feature_indices.tolist()
        observed = b"" if self.observed is None else self.observed.tobytes()
        covariance = b"" if self.covariance is None else self.covariance.tobytes()
        return hashlib.sha256(json.dumps(tables, sort_keys=True).encode() + observed + covariance).hexdigest()

    @property
    def budget(self) -> int:
        return self.config.budget.simulations if self.config.budget else 0

    @property
    def min_simulation_count(self) -> int:
        """The number of successful simulations that a posterior needs."""
        return compute_min_simulation_count(len(self.config.learner.members))

    @property
    def task(self) -> Task:
        config = self.config
        assert self.observed is not None
        seconds = config.simulator.seconds if config.simulator else 0.0
        return Task(
            config.space,
            self.observed,
            config.seed,
            config.learner,
            config.acquisition,
            seconds,
            covariance=self.covariance,
            matched_seed=generate_matched_seed(config.seed) if config.uses_matched_seed else None,
            candidates=self.candidates,
            cheap_ratio=config.cheap_ratio,
            fast_draws=config.declarations.fast_draws if config.space.fast else 1,
        )

    @property
    def simulator_spec(self) -> SimulatorSpec:
        config = self.config
        if not config.simulator:
            raise InputError(
                f"{self.path} has no [simulator]; add one, or run simulations by hand with `lensloop propose`"
            )
        summaries = config.summaries.model_dump() if config.summaries else {}
        survey = {name: values for name, (_, values) in self.survey.items()}
        table = config.simulator.model_dump() | {"memory_gb": config.simulator.memory_gb or self.memory_gb}
        cheap = config.cheap_simulator.model_dump() if config.cheap_simulator else None
        return SimulatorSpec(
            table,
            summaries,
            survey,
            self.sources,
            cheap,
            Path(self.path).name,
            fast_ranges={name: config.space.ranges[name] for name in config.space.fast},
            fast_derived=config.fast_derived,
            suite=self.suite,
        )

    def resolve_point(self, values: Mapping[str, float], key: str) -> dict[str, float]:
        """Return the parameter values that the simulator receives, derived and fixed ones included.

        Args:
            values: Values by name. A parameter with a normal prior defaults to its mean.
            key: The config key or option that gave `values`, for error messages.
        """
        space = self.config.space
        valid_names = [*space.names, *space.fixed]
        for name, value in values.items():
            if name not in valid_names:
                raise InputError(f"{key}: {name} is no free or fixed parameter; {format_suggestion(name, valid_names)}")
            if not np.isfinite(value):
                raise InputError(f"{key}: {name} is {value}; give a finite number")
        values = {name: prior.normal[0] for name, prior in space.priors.items() if prior.normal} | dict(values)
        if missing := [name for name in space.names if name not in values]:
            raise InputError(f"{key}: {missing[0]} has no value; give it one")
        fixed = {name: float(values[name]) for name in space.fixed if name in values}
        params = dataclasses.replace(space, entries={**space.entries, **fixed}).get_parameter_values(
            np.array([values[name] for name in space.names])
        )
        if isinstance(self.config.simulator, RenderSettings):
            with prefix_errors(key):
                self.check_ranges({name: (value, value) for name, value in params.items()})
        return params

    def with_budget(self, simulations: int) -> Self:
        """Return a copy whose `budget.simulations` is `simulations`."""
        tables = self.config.model_dump()
        tables["budget"]["simulations"] = simulations
        return dataclasses.replace(self, config=parse_config(tables))

    def with_dependencies(self, dependencies: Mapping[str, Mapping[str, str]]) -> Self:
        """Return a copy that also has `dependencies`: digests by stage and file name."""
        return dataclasses.replace(self, sources=self.sources.with_dependencies(dependencies))

    def with_functions(self, functions: Mapping[str, bytes]) -> Self:
        """Return a copy that has `functions`, the pickles of a dict config's function objects."""
        return dataclasses.replace(self, sources=dataclasses.replace(self.sources, functions=functions))

    def require_functions(self) -> None:
        """Raise if a simulator is a function object that this process was not given."""
        for table in self.config.simulators.values():
            for key in ("python", "summarise"):
                require_function(getattr(table, key, None) or "", self.sources.functions)

    def inherit_dependencies(self, previous: ResolvedConfig) -> Self:
        """Return a copy with the dependencies of the config `previous`, at the digests that they have now."""
        return dataclasses.replace(self, sources=self.sources.inherit_dependencies(previous.sources))

    def check_ranges(self, ranges: Mapping[str, tuple[float, float]]) -> None:
        """Raise unless the simulators of maps support `ranges`: (minimum, maximum) by parameter name."""
        from lensloop.simulators.parameters import check_parameters  # It loads pyccl.

        ranges = {name: limits for name, limits in ranges.items() if name not in self.config.space.report_only}
        for table in self.config.simulators.values():
            if isinstance(table, RenderSettings):
                check_parameters(table, ranges, len(self.survey["counts"][1]))


@contextlib.contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Put `prefix`, a file name or a key, before the message of any bad-input error that the block raises."""
    try:
        yield
    except BAD_INPUT as error:
        raise InputError(f"{prefix}: {error}") from None
