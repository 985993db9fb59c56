"""Read a run's results. This is the only module that decides what a blind store hides."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state import records
from lensloop.orchestrator.state.records import ConfigRecord, Constraint, FitRecord, RoundRecord
from lensloop.storage.reader import Store
from lensloop.storage.threads import map_in_threads

if TYPE_CHECKING:
    import xarray

    from lensloop.learners.posterior.stored import Posterior

_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?")


class OpenRun(Protocol):
    """What the layers below `results.Run` need of it."""

    @property
    def store(self) -> Store: ...


@dataclass(frozen=True)
class Prediction:
    """The observed data vector and its posterior predictive distribution. Each array is (feature,)."""

    observed: np.ndarray
    mean: np.ndarray
    std: np.ndarray


@dataclass(frozen=True)
class Diagnostics:
    """The arrays behind one fit's checks."""

    losses: np.ndarray
    """(member, checkpoint): validation loss in nats."""
    ranks: np.ndarray
    """(held-out simulation, axis): the rank of the true value, from 0 to 1."""
    coverage: np.ndarray
    """(3, level): the nominal level, the coverage of credible regions, and the coverage by TARP."""
    predicted_features: np.ndarray
    """The indices of the features that have a prediction."""
    residuals: np.ndarray
    """(feature,): observed minus predicted, in σ; NaN without a prediction."""
    prediction: Prediction | None
    """None for a blind store, since the amplitude reveals S8."""


class RunReader:
    """The configs and rounds that one manifest of a store commits, with blinding applied.

    While the store is blind, methods that return parameter values raise `InputError`, and text loses its numbers.
    """

    def __init__(self, store: Store, previous: RunReader | None = None) -> None:
        """Read nothing yet.

        Args:
            store: An open store. Its present manifest is used, without a refresh.
            previous: An earlier reader of the same location. Committed records are immutable, so its cache is reused
                unless another run has replaced the store.
        """
        self.store, self.manifest = store, store.manifest
        self._configs: dict[int, ConfigRecord] = {}
        self._rounds: dict[int, tuple[RoundRecord, dict[str, Constraint]]] = {}
        if previous and previous.manifest.created == self.manifest.created:
            self._configs, self._rounds = previous._configs, previous._rounds

    def load_records(self) -> None:
        """Cache every config and round, in parallel, so that no `get_` method reads the store."""
        map_in_threads(self.get_config, [index for index in range(self.manifest.configs) if index not in self._configs])
        map_in_threads(self.get_round, [index for index in range(self.round_count) if index not in self._rounds])

    @property
    def round_count(self) -> int:
        return len(self.manifest.rounds)

    @property
    def config(self) -> ConfigRecord:
        """The current config."""
        return self.get_config(self.manifest.configs - 1)

    @property
    def is_blind(self) -> bool:
        """Unblinding applies to one observation, so a store with a new observation is blind again."""
        config = self.config
        return config.requests_blinding and all(
            entry["observation"] != config.observation_digest for entry in self.manifest.unblinded
        )

    def require_unblinded(self) -> None:
        """Raise `InputError` if the store is blind."""
        if self.is_blind:
            location = self.store.location
            raise InputError(
                f"{location} is blind, and this would show parameter values; "
                f"once the analysis is final, run `lensloop unblind {location}`"
            )

    def redact_text(self, text: str) -> str:
        """Replace each number in `text` by # if the store is blind: a simulator may print its parameters."""
        return _NUMBER.sub("#", text) if self.is_blind else str(text)

    def get_config(self, index: int) -> ConfigRecord:
        """Return config `index`."""
        if index not in self._configs:
            self._configs[index] = records.read_config(self.store, index)
        return self._configs[index]

    def get_round(self, index: int) -> RoundRecord:
        """Return round `index`."""
        if index not in self._rounds:
            self._rounds[index] = records.read_round(self.store, index)
        return self._rounds[index][0]

    def is_current(self, index: int) -> bool:
        """Whether round `index` used the prior, observation and learner of the current config."""
        return self.get_config(self.manifest.rounds[index]["config"]).fit_digest == self.config.fit_digest

    def get_current_fits(self) -> dict[int, FitRecord]:
        """Return the fits that are valid for the current config, by round index in ascending order."""
        current = filter(self.is_current, range(self.round_count))
        return {index: fit for index in current if (fit := self.get_round(index).fit)}

    def find_posterior_round(self) -> RoundRecord | None:
        """Return the last round if it has a posterior for the current config, and otherwise None."""
        last = self.round_count - 1
        if last < 0 or not self.is_current(last) or not self.get_round(last).has_posterior:
            return None
        return self.get_round(last)

    def require_posterior_round(self) -> RoundRecord:
        """As `find_posterior_round`, but raises `InputError` in place of returning None."""
        if not (record := self.find_posterior_round()):
            location = self.store.location
            raise InputError(f"{location} has no posterior yet; wait for its run, or `lensloop resume {location}`")
        return record

    def get_constraints(self, index: int) -> dict[str, Constraint]:
        """Return the marginal posterior of each reported parameter in round `index`, by name."""
        self.require_unblinded()
        self.get_round(index)
        return self._rounds[index][1]

    def read_posterior(self, index: int | None = None, names: Iterable[str] | None = None) -> Posterior:
        """Read a round's posterior.

        Args:
            index: The round's index. By default, that of `require_posterior_round`.
            names: The arrays to read. By default all, which include the compressor and the likelihood.
        """
        # Deferred so that `status` does not load pydantic.
        from lensloop.learners.posterior.stored import Posterior

        self.require_unblinded()
        record = self.require_posterior_round() if index is None else self.get_round(index)
        # The current config may have other labels.
        space = (self.config if self.is_current(record.index) else self.get_config(record.config_index)).space
        return Posterior(space, *records.read_round_arrays(self.store, record.index, names))

    def read_log_evidence(self, index: int) -> float | None:
        """Read ln p(observed summaries) of round `index`; None if blind, since two priors would locate the peak."""
        return None if self.is_blind else self.store.attrs(records.format_round_path(index)).get("log_evidence")

    def read_observed(self) -> np.ndarray:
        """Read the observed data vector of the current config, (feature,)."""
        return records.read_config_arrays(self.store, self.config.index, ["observed"])[0]["observed"][1]

    def read_diagnostics(self, index: int) -> Diagnostics:
        """Read the diagnostic arrays of round `index`, which must have a fit for the current config."""
        names = ("losses", "ranks", "coverage", "prediction")
        arrays = records.read_round_arrays(self.store, index, names)[0]
        losses, ranks, coverage, (mean, std) = (arrays[name][1] for name in names)
        observed = self.read_observed()
        residuals = np.divide(observed - mean, std, out=np.full(len(mean), np.nan), where=std > 0)
        prediction = None if self.is_blind else Prediction(observed, mean, std)
        return Diagnostics(losses, ranks, coverage, np.flatnonzero(np.isfinite(mean)), residuals, prediction)

    def read_output(self, row: int) -> str:
        """Read the end of what the failed simulation in `row` printed."""
        return self.redact_text(self.store.column("output", row, row + 1)[0])

    def open_round(self, index: int) -> xarray.Dataset:
        """Open round `index` as a lazy dataset. A negative `index` counts from the end."""
        self.require_unblinded()
        return records.open_round_dataset(self.store, range(self.round_count)[index])

    def open_simulations(self) -> xarray.Dataset:
        """Open the rows that have a parameter point as a lazy dataset. A blind store's has no parameter values."""
        status = self.store.column("status")
        rows = self.store.dataset().isel(simulation=slice(len(status)))
        # `Dataset.where` cannot put NaN in an array of StringDType.
        strings = {name: column.astype(object) for name, column in rows.items() if column.dtype.kind == "T"}
        hidden = ["digest", *(("theta", "fast") if self.is_blind else ())]
        return rows.assign(strings | {"status": ("simulation", status)}).drop_vars(hidden, errors="ignore")


def open_reader(source: Location | OpenRun) -> RunReader:
    """Return a reader of the latest manifest of `source`: a store's path or URL, or a `Run`."""
    return RunReader(Store(source) if isinstance(source, str | os.PathLike) else source.store)
