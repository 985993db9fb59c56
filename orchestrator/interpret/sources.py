"""Load posteriors from stores, chain files and memory, as samples of the requested parameters."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.learners.interpret.burn_in import detect_burn_in
from lensloop.learners.interpret.consistency import find_discrepant_part, find_outlier_rows, find_stuck_walkers
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.posterior.stored import LATEX_LABELS
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.formatting.labels import find_latex_error
from lensloop.orchestrator.state.reader import OpenRun, open_reader
from lensloop.simulators.io.text import read_text_table
from lensloop.storage.chains.chain import Chain, ChainPart, SamplerKind
from lensloop.storage.chains.names import ColumnResolver
from lensloop.storage.chains.reader import read_chain
from lensloop.storage.chains.weights import compute_column_weights, is_weight_name

if TYPE_CHECKING:
    from getdist import MCSamples


type SourceLike = str | os.PathLike[str] | OpenRun | MCSamples | Mapping[str, Any]
"""A store, a chain's root or file, an open store, GetDist samples, or columns by name with an optional `weight`."""

STORE_SAMPLE_COUNT = 2**17
MIN_EFFECTIVE_SIZE = 100
MAX_NAN_FRACTION = 0.01
"""Rows with NaN in a requested column are dropped, up to this fraction of the total weight."""


@dataclass(frozen=True)
class Source:
    """A chain after burn-in removal."""

    columns: ColumnResolver
    burn_in: str
    """A description of the burn-in that was removed."""
    warnings: list[str]
    is_prior: bool
    is_file: bool
    """Whether the rows come from chain files, whose consistency is checked."""

    @property
    def name(self) -> str:
        return self.columns.chain.source

    def get_label(self, key: str) -> str:
        """Return the LaTeX that a store's config gives to the quantity `key`, or "" if it has none that is valid."""
        chain = self.columns.chain
        latex = chain.labels.get(self.columns.get_name(key), "") if chain.format_name.startswith("lensloop") else ""
        return latex if key in self.columns.column_indices and latex and not find_latex_error(latex) else ""

    def get_samples(self, keys: Sequence[str]) -> Samples:
        """Return samples, (row, quantity), in an order in which only adjacent rows are correlated.

        Args:
            keys: The quantities, as `columns` names them.
        """
        return self._select_rows(keys)[0]

    def get_log_posterior(self, keys: Sequence[str]) -> np.ndarray:
        """Return the chain's log posterior in the rows of `get_samples(keys)`: (row,), or zeros if it has none."""
        return np.concatenate([part.log_posterior for part in self.columns.chain.parts])[self._select_rows(keys)[2]]

    def is_varying(self, key: str) -> bool:
        """Return whether a quantity is finite and not fixed.

        Args:
            key: The quantity, as `columns` names it.
        """
        try:
            return bool(np.ptp(self.get_samples([key]).values) > 0)
        except InputError:
            return False

    def get_consistent_samples(self, keys: Sequence[str]) -> Samples:
        """As `get_samples`, but raise InputError for outlier rows, or for parts of the chain that disagree.

        Args:
            keys: The quantities, as `columns` names them.
        """
        samples, part_indices, _ = self._select_rows(keys)
        if not self.is_file:
            return samples
        names, parts = [self.columns.get_name(key) for key in keys], self.columns.chain.parts
        if (rows := find_outlier_rows(samples)).size:
            point = ", ".join(
                f"{name} = {value:.7g}" for name, value in zip(names, samples.values[rows[0]], strict=True)
            )
            raise InputError(
                f"{parts[part_indices[rows[0]]].source}: {len(rows)} outlier row(s) dominate the posterior, such as "
                f"the row with {point} and {samples.weights[rows[0]] / samples.weights.sum():.2%} of the weight; "
                "delete or correct them"
            )
        order = np.argsort(part_indices, kind="stable")
        present, starts = np.unique(part_indices[order], return_index=True)
        if discrepancy := find_discrepant_part([samples[rows] for rows in np.split(order, starts[1:])]):
            index, column = present[discrepancy[0]], discrepancy[1]
            own, rest = samples[part_indices == index], samples[part_indices != index]
            others = parts[present[0]].source if len(present) == 2 else "the rest of the chain"
            raise InputError(
                f"{parts[index].source} has {names[column]} = {own.mean[column]:.4g} ± {own.std[column]:.2g}, but "
                f"{others} has {rest.mean[column]:.4g} ± {rest.std[column]:.2g}: it is stuck, unconverged or from "
                "another run. Remove it, or run the sampler for longer"
            )
        return samples

    def require_samples(self, keys: Sequence[str]) -> Samples:
        """As `get_consistent_samples`, but also raise InputError if the effective sample size is too small.

        Args:
            keys: The quantities, as `columns` names them.
        """
        samples, min_size = self.get_consistent_samples(keys), max(MIN_EFFECTIVE_SIZE, 10 * len(keys))
        if samples.effective_size < min_size:
            raise InputError(
                f"{self.name} has too few effective samples: {samples.effective_size:.0f} in {len(samples.weights)} "
                f"rows; expected at least {min_size}. Run the chain for longer"
            )
        return samples

    def build_report(self, keys: Sequence[str], samples: Samples) -> dict[str, Any]:
        """Return the chain's entry in the JSON output.

        Args:
            keys: The quantities, as `columns` names them.
            samples: Their samples, (row, quantity).
        """
        return {
            "source": self.name,
            "format": self.columns.chain.format_name,
            "rows": len(samples.weights),
            "effective_samples": round(samples.effective_size),
            "burn_in": self.burn_in,
            "columns": [self.columns.get_name(key) for key in keys],
            "mean": samples.mean.tolist(),
            "std": samples.std.tolist(),
        }

    def _select_rows(self, keys: Sequence[str]) -> tuple[Samples, np.ndarray, np.ndarray]:
        """Return the finite samples of `keys`, and for each its chain part's index and its index among all rows."""
        chain = self.columns.chain
        values = np.concatenate(
            [np.column_stack([self.columns.compute_values(key, part.values) for key in keys]) for part in chain.parts]
        )
        weights = np.concatenate([part.weights for part in chain.parts])
        is_finite = np.isfinite(values)
        nan_fractions = weights @ ~is_finite / weights.sum()
        if nan_fractions.max() > MAX_NAN_FRACTION:
            raise InputError(
                f"{self.name}: {self.columns.get_name(keys[nan_fractions.argmax()])} is NaN or infinite in "
                f"{nan_fractions.max():.0%} of the samples; expected at most {MAX_NAN_FRACTION:.0%}. Omit it"
            )
        # A nested chain starts with points of negligible weight, whose derived values can be extreme.
        rows = np.flatnonzero(is_finite.all(1) & (weights > 1e-30 * weights.max()))
        if chain.kind in (SamplerKind.NESTED, SamplerKind.INDEPENDENT):
            rows = np.random.default_rng(0).permutation(rows)
        part_indices = np.repeat(np.arange(len(chain.parts)), [len(part.weights) for part in chain.parts])
        return Samples(values[rows], weights[rows] / weights.max()), part_indices[rows], rows


def is_store(source: SourceLike) -> bool:
    """Return whether a source is a lensloop store.

    Args:
        source: A path or an object in memory.
    """
    if isinstance(source, str | os.PathLike):
        return "://" in os.fspath(source) or any(Path(source, name).exists() for name in ("zarr.json", "driver"))
    return hasattr(source, "posterior")


def load_source(source: SourceLike, burn_in: float | None = None, *, as_prior: bool = False) -> Source:
    """Read a source and remove its burn-in.

    Args:
        source: A store, a chain, or samples in memory.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
        as_prior: Whether prior samples are expected. A store then gives samples of its prior.
    """
    if burn_in is not None and not 0 <= burn_in < 1:
        raise InputError(f"burn_in is {burn_in:g}; expected a fraction of each chain in [0, 1), such as 0.3")
    is_file = False
    if is_store(source):
        chain = _read_store_chain(source, as_prior)
    elif isinstance(source, str | os.PathLike):
        is_file = True
        chain = read_chain(source, partial(read_text_table, allow_text=True, allow_empty=True, drop_truncated=True))
    else:
        chain = _convert_samples(source)
    if chain.posterior_error and not as_prior:
        raise InputError(chain.posterior_error)
    if chain.kind is SamplerKind.MCMC:
        chain, description = _remove_burn_in(chain, burn_in)
    else:
        reasons = {SamplerKind.NESTED: "nested sampling", SamplerKind.INDEPENDENT: "independent samples"}
        description = f"no burn-in removed ({reasons.get(chain.kind, 'already processed')})"
    return Source(ColumnResolver(chain), description, [*chain.warnings], as_prior, is_file)


def _remove_burn_in(chain: Chain, burn_in: float | None) -> tuple[Chain, str]:
    """Return `chain` with one part per walker, without burn-in or stuck walkers, and a description of the burn-in."""
    sampled = [index for index, name in enumerate(chain.names) if name not in chain.derived]
    parts, fractions, warnings = [], [], [*chain.warnings]
    for part in chain.parts:
        walker_count = min(part.walker_count, len(part.weights))
        rows = np.arange(len(part.weights) // walker_count * walker_count).reshape(-1, walker_count)
        is_stuck = find_stuck_walkers(part.log_posterior[rows])
        if is_stuck.any():
            indices = ", ".join(map(str, np.flatnonzero(is_stuck)))
            warnings.append(f"{part.source}: dropped the stuck walkers {indices} of {walker_count}")
        rows = rows[:, ~is_stuck]
        if burn_in is None:
            start = detect_burn_in(part.log_posterior[rows].mean(1), part.values[:, sampled][rows].mean(1))
        else:
            start = int(burn_in * len(rows))
        fractions.append(start / len(rows))
        for walker, walker_rows in zip(np.flatnonzero(~is_stuck), rows[start:].T, strict=True):
            name = part.source if walker_count == 1 else f"{part.source} (walker {walker})"
            parts.append(replace(part[walker_rows], source=name, walker_count=1))
    low, high = (f"{100 * fraction:.2g}%" for fraction in (min(fractions), max(fractions)))
    amount = high if low == high else f"{low} to {high}"
    if any(fractions):
        description = (
            f"burn-in removed: the first {amount} of each chain, as {'detected' if burn_in is None else 'asked'}"
        )
    else:
        description = f"no burn-in removed ({'it starts in equilibrium' if burn_in is None else 'as asked'})"
    if burn_in is None and max(fractions) > 0.55:
        warnings.append(f"{chain.source} still drifts after half of its length, so it may not have converged")
    return replace(chain, parts=tuple(parts), warnings=tuple(warnings)), description


def _read_store_chain(source: Any, as_prior: bool) -> Chain:
    from lensloop.learners.priors.design import sample_prior_sobol

    reader = open_reader(source)
    posterior, location = reader.read_posterior(), reader.store.location
    space, state, weights = posterior.space, reader.store.state(), np.ones(STORE_SAMPLE_COUNT)
    if as_prior:
        theta = sample_prior_sobol(space, STORE_SAMPLE_COUNT, 0)
        values = space.append_derived(theta[:, [space.names.index(name) for name in space.inferred]])
    elif posterior.attrs["method"] == "grid":
        values = posterior.sample(STORE_SAMPLE_COUNT)
    else:
        # Repeated draws would inflate the effective sample size.
        values, repeats = np.unique(posterior.arrays["samples"][1], axis=0, return_counts=True)
        weights = repeats.astype(float)
    warning = f"{location}: this is the latest round's posterior; the run's state is {state}"
    return Chain(
        location,
        "lensloop prior" if as_prior else "lensloop store",
        SamplerKind.INDEPENDENT,
        posterior.names,
        (ChainPart(location, values.astype(float), weights.astype(float), np.zeros(len(values))),),
        frozenset(posterior.names) - set(space.inferred),
        {name: LATEX_LABELS[name] for name in ("omega_m", "omega_b")} | space.latex,
        warnings=() if as_prior or state == "finished" else (warning,),
    )


def _convert_samples(source: Any) -> Chain:
    """Return GetDist samples or a mapping of columns as a chain that has no burn-in."""
    if not isinstance(source, Mapping):
        params, name = source.getParamNames().names, source.getName() or "the samples"
        return Chain(
            name,
            "GetDist samples",
            SamplerKind.PROCESSED if source.sampler == "mcmc" else SamplerKind.INDEPENDENT,
            tuple(param.name for param in params),
            (ChainPart(name, source.samples, source.weights, np.zeros(source.numrows)),),
            frozenset(param.name for param in params if param.isDerived),
            {param.name: param.label or "" for param in params},
        )
    columns = {name: np.asarray(column, float) for name, column in source.items()}
    shapes, names = {column.shape for column in columns.values()}, tuple(n for n in columns if not is_weight_name(n))
    if len(shapes) != 1 or len(next(iter(shapes))) != 1 or not names:
        raise InputError(
            f"the samples have shapes {sorted(shapes)}; expected one-dimensional arrays of one length, one for each "
            "parameter"
        )
    (weights,) = compute_column_weights("the samples", list(columns), [np.column_stack(list(columns.values()))])
    if not (np.isfinite(weights).all() and weights.any() and weights.min() >= 0):
        raise InputError("the samples' weights must be finite, not negative, and not all zero")
    part = ChainPart("the samples", np.column_stack([columns[name] for name in names]), weights, np.zeros(len(weights)))
    return Chain("the samples", "arrays", SamplerKind.INDEPENDENT, names, (part,))
