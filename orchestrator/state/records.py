"""Typed records of a store's configs and rounds. No other module of the orchestrator builds their paths.

The array readers apply no blinding, since the code that writes a run needs every value. Use `RunReader` for output.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict

import numpy as np

from lensloop.storage.layout import Labelled
from lensloop.storage.reader import Store

if TYPE_CHECKING:
    import xarray

    from lensloop.learners.priors.parameters import ParameterSpace

CONVERGENCE_KEYS = ("disagreement", "converged", "failure_mass")


class Constraint(TypedDict):
    """The marginal posterior of one parameter, as `status --json` prints it."""

    mean: float
    std: float
    quantiles: list[float]
    """At 2.5, 16, 50, 84 and 97.5%."""


@dataclass(frozen=True)
class ConfigRecord:
    """The attributes of one stored config."""

    index: int
    settings: dict[str, Any]
    """The config's tables as JSON, with defaults."""
    text: str
    """The config file's content; empty for a config given as a dict."""
    fit_digest: str
    """Digest of the seed, prior, learner and observation. A fit is valid for every config with the same digest."""
    observation_digest: str
    feature_names: list[str] | None
    versions: dict[str, str]
    metadata: dict[str, Any]
    """What was measured on the observation: `catalogue` and `conventions`."""

    @property
    def budget(self) -> int:
        return self.settings["budget"]["simulations"]

    @property
    def tolerance(self) -> float | None:
        """The error, in σ, at which the run stops early."""
        return self.settings["budget"]["tolerance"]

    @property
    def has_simulator(self) -> bool:
        """False also if `[simulator]` only describes simulations that are run by hand."""
        return "cpus" in (self.settings["simulator"] or {})

    @property
    def failures_are_random(self) -> bool:
        return (self.settings["simulator"] or {}).get("failures_are_random", False)

    @property
    def has_candidates(self) -> bool:
        return bool(self.settings["acquisition"].get("candidates"))

    @property
    def is_frozen(self) -> bool:
        return self.settings["learner"].get("frozen", False)

    @property
    def requests_blinding(self) -> bool:
        return self.settings.get("blind", False)

    @property
    def mock(self) -> dict[str, float] | None:
        """The true parameter values of a mock observation."""
        return (self.settings["observation"] or {}).get("mock")

    @cached_property
    def space(self) -> ParameterSpace:
        # Deferred so that `status` does not load pydantic.
        from lensloop.orchestrator.config.parsing import parse_config

        return parse_config({"parameters": self.settings["parameters"]}).space


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one hypothesis test."""

    passed: bool
    p_value: float


@dataclass(frozen=True)
class CheckReport:
    """The checks of one fit. They reveal no parameter value."""

    coverage: CheckResult
    goodness_of_fit: CheckResult
    chi_squared: float
    expected_chi_squared: float
    method_passed: bool
    """Whether the grid or the sampler converged."""
    r_hat: float | None
    """None unless the posterior was sampled."""
    error: float
    """The largest error of a parameter of interest, in σ. It is stored as `disagreement`."""
    is_calibrated: bool
    """False for a round of release 0.1, whose `error` is only the scatter of the members."""
    parameter_errors: dict[str, float]
    """The calibrated error of each parameter, in σ; empty unless `is_calibrated`."""
    outlier_rows: list[int]
    converged: bool
    simulation_count: int
    """The successful simulations that the fit used."""
    json: dict[str, Any] = field(repr=False)
    """The stored attribute. `check --json` prints it with the verdict."""

    @classmethod
    def from_json(cls, check: dict[str, Any]) -> Self:
        """Parse `check`, the attribute of that name of a round."""
        coverage, fit, method = check["coverage"], check["fit"], check["method"]
        return cls(
            coverage=CheckResult(coverage["passed"], coverage["p_value"]),
            goodness_of_fit=CheckResult(fit["passed"], fit["p_value"]),
            chi_squared=fit["chi_squared"],
            expected_chi_squared=fit["expected"],
            method_passed=method["passed"],
            r_hat=method["r_hat"] if method["name"] == "sampler" else None,
            error=check["disagreement"],
            is_calibrated="errors" in check,
            parameter_errors=check.get("errors", {}),
            outlier_rows=check.get("outliers", []),
            converged=check["converged"],
            simulation_count=check["simulations"],
            json=check,
        )


@dataclass(frozen=True)
class MemberRecord:
    """One member of the ensemble."""

    kind: str
    weight: float
    """Its stacking weight."""
    has_network: bool
    """False if the member is the regression alone."""


@dataclass(frozen=True)
class TrialRecord:
    """One trial of the hyperparameter search."""

    number: int
    gain: float
    """Validation gain over the hyperparameters then in use, in nats."""
    hyperparameters: dict[str, float]


@dataclass(frozen=True)
class FitRecord:
    """How one round's likelihood was fitted, and its checks."""

    checks: CheckReport
    axes: list[str]
    """The names of the coordinates in which it was fitted."""
    compressor: str
    members: list[MemberRecord]
    trials: list[TrialRecord]

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> Self:
        """Parse `attrs`, the attributes of a round that has checks."""
        return cls(
            checks=CheckReport.from_json(attrs["check"]),
            axes=attrs["axes"],
            compressor=attrs["compressor"],
            members=[MemberRecord(m["kind"], m["weight"], m.get("size") != 0) for m in attrs["members"]],
            trials=[TrialRecord(trial["number"], trial["value"], trial["params"]) for trial in attrs["trials"]],
        )


@dataclass(frozen=True)
class RoundRecord:
    """One round's manifest entry and attributes. It holds no parameter value, so a blind store can show all of it."""

    index: int
    config_index: int
    training_row_count: int
    """The round learned from the rows below this index, except `skipped_rows`."""
    skipped_rows: list[int]
    """The rows below `training_row_count` that were still running, because the round did not wait for stragglers."""
    proposed_rows: range
    has_posterior: bool
    convergence: dict[str, Any]
    """`disagreement`, `converged` and `failure_mass`, as `status --json` prints them."""
    fit: FitRecord | None
    """None for a round that only proposed points."""

    def count_training_simulations(self, is_cheap: np.ndarray) -> int:
        """Return how many expensive rows the round learned from, given `is_cheap`, (row,) of bool."""
        return int(np.sum(~is_cheap[: self.training_row_count]) - np.sum(~is_cheap[self.skipped_rows]))


def read_config(store: Store, index: int | None = None) -> ConfigRecord:
    """Read the attributes of config `index` of `store`. By default, those of the current config."""
    index = _resolve_config_index(store, index)
    attrs = store.attrs(_format_config_path(index))
    return ConfigRecord(
        index=index,
        settings=attrs["config"],
        text=attrs["text"],
        fit_digest=attrs["question"],
        observation_digest=attrs["observation"],
        feature_names=attrs["feature_names"],
        versions=attrs["versions"],
        metadata=attrs.get("facts", {}),
    )


def read_round(store: Store, index: int) -> tuple[RoundRecord, dict[str, Constraint]]:
    """Read the attributes of round `index` of `store`. Returns its record, and separately its constraints by name."""
    entry, attrs = store.manifest.rounds[index], store.attrs(format_round_path(index))
    record = RoundRecord(
        index=index,
        config_index=entry["config"],
        training_row_count=entry["uses"],
        skipped_rows=entry.get("skipped", []),
        proposed_rows=range(entry["start"], entry["start"] + entry["size"]),
        has_posterior="posterior" in attrs,
        convergence={key: attrs.get(key) for key in CONVERGENCE_KEYS},
        fit=FitRecord.from_attrs(attrs) if "check" in attrs else None,
    )
    return record, attrs.get("posterior", {})


def read_config_arrays(
    store: Store, index: int | None = None, names: Iterable[str] | None = None
) -> tuple[dict[str, Labelled], dict[str, Any]]:
    """Read a config's arrays and attributes as they were written.

    Args:
        store: The store.
        index: The config's index. By default, the current config.
        names: The arrays to read. By default, all.
    """
    return store.record(_format_config_path(_resolve_config_index(store, index)), names)


def read_round_arrays(
    store: Store, index: int, names: Iterable[str] | None = None
) -> tuple[dict[str, Labelled], dict[str, Any]]:
    """Read a round's arrays and attributes as they were written.

    Args:
        store: The store.
        index: The round's index.
        names: The arrays to read. By default, all.
    """
    return store.record(format_round_path(index), names)


def open_round_dataset(store: Store, index: int) -> xarray.Dataset:
    """Open round `index` of `store` as a lazy dataset."""
    return store.dataset(format_round_path(index))


def _resolve_config_index(store: Store, index: int | None) -> int:
    return store.manifest.configs - 1 if index is None else index


def _format_config_path(index: int) -> str:
    return f"configs/{index}"


def format_round_path(index: int) -> str:
    """Return the path of the record of round `index`."""
    return f"rounds/{index}"
