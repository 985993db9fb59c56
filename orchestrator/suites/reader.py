"""Read a suite of simulations from a text table, a .npz file or another store."""

import dataclasses
import itertools
import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.campaign import read_simulated_priors, read_stored_config
from lensloop.orchestrator.campaign.cnn_inputs import read_row_maps
from lensloop.orchestrator.campaign.matched_seeds import require_distinct_results
from lensloop.orchestrator.campaign.simulation_requests import append_derived_values
from lensloop.orchestrator.config.columns import find_parameter_columns, format_names, read_parameter_table
from lensloop.orchestrator.config.compatibility import describe_simulator_changes, describe_summary_changes
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.schema.common import MAX_SIMULATIONS
from lensloop.orchestrator.config.upgrades import inherit_omitted_settings
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.processes.worker import open_simulator_process
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.suites.fast_values import FAST_SEED_COLUMN, align_fast_values, split_fast_values
from lensloop.orchestrator.suites.precision import find_rounded_copies
from lensloop.simulators.fast_stage import list_distinct_draws
from lensloop.simulators.io.arrays import require_file
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.layout import Status
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store

log = logging.getLogger("lensloop")

NO_SEED = -1
_MAX_UNCOVERED_FRACTION = 0.2
"""A table that leaves more than this fraction of a prior empty supports only its bounding box."""
_MAX_INVALID_FRACTION = 0.01
"""Of a simulation's realisations. Dropping more would select on the data, so the simulation fails instead."""


@dataclass(frozen=True)
class Suite:
    """The simulations of one source."""

    source: str
    theta: np.ndarray
    """(simulation, parameter), in the column order of the destination store."""
    seeds: np.ndarray
    """(simulation,), with `NO_SEED` where the source has none."""
    outcomes: list[Outcome]
    priors: list[dict[str, Any]]
    """The `[parameters]` tables that these simulations support."""
    feature_names: tuple[str, ...] = ()
    """Case-folded; empty if the source does not name its features."""

    def align_features(self, expected_names: Sequence[str]) -> Suite:
        """Return the suite with its features in the order of `expected_names`, which is empty for a first table."""
        names = self.feature_names
        if not expected_names:
            _require_ascending_features(self.source, names, is_strict=True)
        if not names or not expected_names or list(names) == list(expected_names):
            return self
        if sorted(names) != sorted(expected_names) or len(set(names)) < len(names):
            raise InputError(
                f"{self.source} has the features {format_names(names)}, but the store's earlier tables have "
                f"{format_names(expected_names)}; rename the columns if they hold the same statistic, "
                "or import them into a new store"
            )
        order = [names.index(name) for name in expected_names]
        outcomes = [
            outcome if outcome.summary is None else dataclasses.replace(outcome, summary=outcome.summary[:, order])
            for outcome in self.outcomes
        ]
        return dataclasses.replace(self, outcomes=outcomes, feature_names=tuple(expected_names))


def require_source(source: str) -> None:
    """Raise unless `source` is a file or a store, so that a mistyped path costs no mock simulation."""
    if is_store(source):
        Store(source)
    else:
        require_file(Path(source))


def inherit_source_settings(inputs: ResolvedConfig, source: str) -> ResolvedConfig:
    """Return `inputs` with the settings that it omits and that `source`, if it is a store, was simulated with."""
    return inherit_omitted_settings(inputs, read_stored_config(Store(source))) if is_store(source) else inputs


def read_suite(source: str, inputs: ResolvedConfig) -> Suite:
    """Read the table, .npz file or store `source`, and validate it against the config and observation of `inputs`."""
    if is_store(source):
        suite = _read_store(Store(source), inputs)
    elif inputs.config.uses_network:
        raise InputError(f'{source} has no maps, which the summary "cnn" needs; import a store, or leave it out of use')
    elif source.lower().endswith(".npz"):
        suite = _build_suite(source, *read_npz_entries(Path(source), inputs.config.space), inputs)
    else:
        suite = _read_table(Path(source), inputs)
    assert inputs.observed is not None
    for length in {outcome.summary.shape[1] for outcome in suite.outcomes if outcome.summary is not None}:
        if length != len(inputs.observed):
            counted = f" ({format_names(suite.feature_names)})" if suite.feature_names else ""
            raise InputError(
                f"{source} has data vectors of {length} values, but the observation has {len(inputs.observed)}; "
                f"in a table, every numeric column that is neither a parameter nor `seed` is a feature{counted}"
            )
    simulator_names = [name.casefold() for name in inputs.feature_names or ()]
    return (
        suite.align_features(simulator_names)
        if len(simulator_names) > 0 and set(simulator_names) == set(suite.feature_names)
        else suite
    )


def is_store(source: str) -> bool:
    """Return whether `source` names a store, and not a file."""
    return "://" in source or Path(source).is_dir()


def _read_table(path: Path, inputs: ResolvedConfig) -> Suite:
    columns, vectors, feature_names = read_table_entries(path, inputs)
    _restore_rounded_copies(columns, vectors, inputs)
    return dataclasses.replace(_build_suite(str(path), columns, vectors[:, None], inputs), feature_names=feature_names)


def read_table_entries(path: Path, inputs: ResolvedConfig) -> tuple[dict[str, np.ndarray], np.ndarray, tuple[str, ...]]:
    """Return the (row,) parameters and seeds, the (row, feature) vectors and the case-folded names of the features.

    Args:
        path: A text table with a header.
        inputs: Gives the parameters' names and the observation's length.
    """
    space = inputs.config.space
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} has no header, so its columns are unknown; save named arrays with numpy.savez")
    table, names = read_parameter_table(path, space.names, f"{' '.join(space.names)} seed x1 x2 ...")
    parameter_indices = find_parameter_columns(path, names, _list_known_names(space), space.names, table.text_columns)
    feature_indices = sorted(set(range(len(names))) - {*parameter_indices.values(), *table.text_columns})
    is_empty = np.isnan(table.values).all(axis=0)
    filled_indices = [index for index in feature_indices if not is_empty[index]]
    if inputs.observed is not None and len(filled_indices) == len(inputs.observed):
        feature_indices = filled_indices
    elif len(table.values) > 1 and 0 < len(filled_indices) < len(feature_indices):
        name = next(names[index] for index in feature_indices if is_empty[index])
        raise InputError(f"{path}: column {name!r} has no value; fill it, or remove it")
    if not feature_indices:
        raise InputError(f"{path} has no data vectors; add their values as more columns, and name those in the header")
    feature_names = tuple(names[index].casefold() for index in feature_indices)
    _require_ascending_features(str(path), feature_names, is_strict=False)
    first, last = feature_indices[0], feature_indices[-1]
    # A slice is a view; a list of indices copies the table.
    vectors = table.values[:, slice(first, last + 1) if last - first < len(feature_indices) else feature_indices]
    columns = {name: table.values[:, index] for name, index in parameter_indices.items()}
    return columns, vectors, feature_names


def _restore_rounded_copies(columns: Mapping[str, np.ndarray], vectors: np.ndarray, inputs: ResolvedConfig) -> None:
    """Overwrite each row that repeats another with fewer digits by that row, so that it counts as an exact repeat.

    `columns` holds the (row,) parameters and seeds, and `vectors` is (row, feature). Both are changed in place.
    """
    names, seeds = inputs.config.space.names, columns.get("seed", np.full(len(vectors), NO_SEED))
    points = np.column_stack([*(columns[name] for name in names), seeds])
    replacements = {}
    for copy, original in zip(*find_rounded_copies(points[:, :-1], vectors), strict=True):
        is_same_seed = np.isclose(seeds[copy], seeds[original], rtol=5e-6, atol=0)
        # Without a seed, equal counts at nearby points may be a coincidence.
        if is_same_seed and (seeds[copy] != NO_SEED or not is_discrete(vectors[[copy, original]], inputs)):
            vectors[copy], replacements[points[copy].tobytes()] = vectors[original], original
    # The other realisations at a rounded point belong to the same simulation.
    for row, point in enumerate(points if replacements else ()):
        if (original := replacements.get(point.tobytes())) is not None:
            for column in columns.values():
                column[row] = column[original]


def _require_ascending_features(source: str, names: Sequence[str], *, is_strict: bool) -> None:
    """Refuse numbered `names` in string order (x1, x10, x2); with `is_strict`, any permutation of x1 ... xN."""
    numbers_by_prefix = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d+)", name):
            numbers_by_prefix[match[1]].append(match[2])
    for prefix, numbers in numbers_by_prefix.items():
        values = sorted(map(int, numbers))
        is_index = is_strict and values == list(range(values[0], values[0] + len(values)))
        for left, right in itertools.pairwise(numbers):
            if int(left) > int(right) and (is_index or left < right):
                raise InputError(
                    f"{source} has {prefix}{left} before {prefix}{right}, and features count in the order of their "
                    "columns; put them in the observation's order, or rename them if they are"
                )


def read_npz_entries(path: Path, space: ParameterSpace | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the arrays of the parameters and the seed, and the (entry, realisation, feature) vectors.

    An array has the shape (entry,), or (entry, realisation) if it differs between fast draws. Without `space`, only
    the vectors are read.
    """
    try:
        with np.load(path) as file:
            indices = find_parameter_columns(path, file.files, _list_known_names(space), space.names) if space else {}
            columns = {name: file[file.files[index]].astype(float) for name, index in indices.items()}
            summary = file["summary"].astype(float, casting="same_kind", copy=False)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {error}; save one array of numbers for each parameter, and `summary`") from None
    per_draw_names = {*space.fast, *space.expressions, FAST_SEED_COLUMN} if space else set()
    has_valid_shapes = all(
        column.shape == summary.shape[:1] or (name in per_draw_names and column.shape == summary.shape[:-1])
        for name, column in columns.items()
    )
    if summary.ndim not in (2, 3) or not summary.size or not has_valid_shapes:
        raise InputError(
            f"{path}: summary has shape {summary.shape}; expected (simulation, feature) or "
            "(simulation, realisation, feature), and each parameter as (simulation,). "
            "One with fast = true may be (simulation, realisation)"
        )
    return columns, summary.reshape(len(summary), -1, summary.shape[-1])


def _list_known_names(space: ParameterSpace) -> list[str]:
    """Return the names of the columns that are not features."""
    return [*space.ranges, "seed", *([FAST_SEED_COLUMN] if space.fast else [])]


def _build_suite(source: str, columns: Mapping[str, np.ndarray], summary: np.ndarray, inputs: ResolvedConfig) -> Suite:
    """Validate the `columns`, and group the entries of `summary` (entry, realisation, feature)."""
    space = inputs.config.space
    theta, fast = split_fast_values(source, columns, summary, space)
    seeds = columns.get("seed", np.full(len(theta), NO_SEED))
    if (invalid := np.argwhere(~np.isfinite(theta))).size:
        raise InputError(
            f"{source}: {space.names[invalid[0, 1]]} is not finite in row {invalid[0, 0] + 1} of numbers; correct it"
        )
    if (rows := np.flatnonzero(~(np.abs(seeds) < 2**53) | (seeds != np.round(seeds)))).size:
        raise InputError(
            f"{source}: seed is {seeds[rows[0]]} in row {rows[0] + 1} of numbers; expected an integer below "
            "2**53. Correct or drop that column"
        )
    for name in space.fixed.keys() & columns.keys():
        if not np.allclose(columns[name], space.fixed[name], rtol=1e-4, atol=0):
            raise InputError(
                f"{source}: {name} is not always {space.fixed[name]}, as the config fixes it; give it a prior"
            )
    # Entries with equal slow parameters and seed are realisations of one simulation, which training never splits.
    _, first_entries, groups = np.unique(
        np.column_stack([theta[:, ~np.isin(space.names, space.fast)], seeds]), True, True, axis=0
    )
    if len(first_entries) > MAX_SIMULATIONS:
        raise InputError(
            f"{source} has {len(first_entries):,} simulations, and the limit is {MAX_SIMULATIONS:,}; split it"
        )
    leaders, grouped = first_entries[groups.ravel()], []
    for _, members in itertools.groupby(np.argsort(leaders, kind="stable").tolist(), leaders.__getitem__):
        entries = list(members)
        vectors = summary[entries[0]] if len(entries) == 1 else summary[entries].reshape(-1, summary.shape[-1])
        grouped.append(Outcome(0, vectors, fast=None if fast is None else fast[entries].reshape(len(vectors), -1)))
    outcomes = _build_outcomes(source, grouped, inputs)
    first_entries.sort()
    theta, seeds = theta[first_entries], seeds[first_entries].astype(np.int64)
    return Suite(source, theta, seeds, outcomes, [_compute_supported_prior(theta, fast, inputs)])


def is_discrete(vectors: np.ndarray, inputs: ResolvedConfig) -> bool:
    """Return whether independent realisations such as `vectors` can be equal by chance, given `inputs`."""
    return bool(inputs.config.simulator and inputs.config.simulator.discrete) or not (vectors % 1).any()


def _build_outcomes(source: str, simulations: Sequence[Outcome], inputs: ResolvedConfig) -> list[Outcome]:
    """Return the `simulations` without invalid or repeated realisations. One that has no other fails."""
    valid = [_drop_invalid_realisations(outcome) for outcome in simulations]
    occurrences = [_group_equal_rows(np.asarray(outcome.summary)) for outcome in valid]
    # Counts repeat by chance, but not every row of a file does, unless the file was concatenated with itself.
    repeat_count = int(np.gcd.reduce([len(rows) for groups in occurrences for rows in groups] or [1]))
    outcomes, dropped_count = [], 0
    for outcome, groups, original in zip(valid, occurrences, simulations, strict=True):
        if len(groups) < len(vectors := np.asarray(outcome.summary)):
            is_countable = is_discrete(vectors, inputs)
            kept = [row for rows in groups for row in rows[: len(rows) // repeat_count if is_countable else 1]]
            outcome = outcome.select_realisations(np.sort(kept))
        count = len(np.asarray(outcome.summary))
        dropped_count += len(np.asarray(original.summary)) - count if count else 0
        outcomes.append(outcome if count else Outcome(0, None, message="imported as NaN or infinite"))
    if dropped_count:
        log.warning("%s: %d realisations are repeated or not finite, and are left out", source, dropped_count)
    return outcomes


def _drop_invalid_realisations(outcome: Outcome) -> Outcome:
    """Return the finite realisations of `outcome`, or none if too many are partly invalid. Rows of NaN are padding."""
    vectors = np.asarray(outcome.summary)
    is_finite = np.isfinite(vectors).all(axis=1)
    if is_finite.all():
        return outcome
    invalid_count = np.sum(~is_finite & ~np.isnan(vectors).all(axis=1))
    is_acceptable = invalid_count <= _MAX_INVALID_FRACTION * (invalid_count + is_finite.sum())
    return outcome.select_realisations(is_finite & is_acceptable)


def _group_equal_rows(vectors: np.ndarray) -> Sequence[Sequence[int]]:
    if len(vectors) == 1:
        return ((0,),)
    groups = defaultdict(list)
    for index, vector in enumerate(vectors):
        groups[vector.tobytes()].append(index)
    return list(groups.values())


def _compute_supported_prior(theta: np.ndarray, fast: np.ndarray | None, inputs: ResolvedConfig) -> dict[str, Any]:
    """Return the `[parameters]` table, cut to the points' bounding box where that leaves much of a prior empty.

    `theta` is (simulation, parameter), and `fast` is (entry, realisation, fast parameter).
    """
    # SciPy's statistics take a second to load, which other commands need not pay.
    from lensloop.learners.priors.design import sample_prior_sobol

    space, table = inputs.config.space, inputs.config.model_dump(mode="json")["parameters"]
    low, high = theta.min(axis=0), theta.max(axis=0)
    if fast is not None:
        is_fast = np.isin(space.names, space.fast)
        low[is_fast], high[is_fast] = fast.min(axis=(0, 1)), fast.max(axis=(0, 1))
    margin = (high - low) * max(0.05, 4 / len(theta)) + np.spacing(np.abs(theta).max(axis=0))
    low, high, draws = low - margin, high + margin, sample_prior_sobol(space, 1024, 0)
    for index in np.flatnonzero(np.mean((draws < low) | (draws > high), axis=0) > _MAX_UNCOVERED_FRACTION):
        lowest = max(low[index], 0.0) if space.has_s_8 and space.names[index] in ("omega_m", "sigma_8") else low[index]
        table[space.names[index]] = {"uniform": [float(lowest), float(high[index])]}
    return table


def _read_store(store: Store, inputs: ResolvedConfig) -> Suite:
    if not inputs.config.blind:
        RunReader(store).require_unblinded()
    source_inputs, names = read_stored_config(store), inputs.config.space.names
    if set(names) != set(store.manifest.parameters):
        raise InputError(
            f"{store.location} has the parameters {', '.join(store.manifest.parameters)}, not {', '.join(names)}"
        )
    if "digest" in store.manifest.column_names:
        columns = {name: store.column(name) for name in ("digest", "theta", "seed")}
        require_distinct_results(source_inputs.config, columns, store.location)
    if not (source_inputs.config.simulator and inputs.config.simulator):
        # With no simulator on one side, only the fixed parameters can be compared.
        source_inputs = dataclasses.replace(
            inputs, config=inputs.config.model_copy(update={"parameters": source_inputs.config.parameters})
        )
        vars(source_inputs.config).pop("space", None)
    if changes := describe_simulator_changes(source_inputs, inputs):
        raise InputError(
            f"{store.location} was made by another simulator: {'; '.join(changes)}. Undo that to import it"
        )
    rows = np.flatnonzero((store.column("status") != Status.PENDING) & ~store.manifest.is_cheap)
    results = store.read_row_results(rows)
    metadata = [
        store.column(name)[rows].tolist() for name in ("attempts", "started", "finished", "worker", "message", "output")
    ]
    outcomes = [Outcome(row, None, *values) for row, *values in zip(rows.tolist(), *metadata, strict=True)]
    for outcome in outcomes:
        if result := results.get(outcome.row):
            outcome.summary, outcome.fast = result.summary, result.fast
    theta = store.column("theta")[:, [store.manifest.parameters.index(name) for name in names]]
    if (incomplete := rows[np.isnan(theta[rows]).any(axis=1)]).size:
        raise InputError(
            f"{store.location}: row {incomplete[0]} is finished but has no point, as in a copy that was made during a "
            "run; copy the store again"
        )
    align_fast_values(store, outcomes, theta, inputs.config.space)
    seeds, feature_names = store.column("seed"), tuple(store.manifest.table_columns)
    if changes := describe_summary_changes(source_inputs, inputs):
        simulator = source_inputs.config.simulator
        if not store.backend.list_directory("maps/")[1:] or not (simulator and simulator.keep_maps):
            raise InputError(
                f"{store.location} kept no maps, so its summaries cannot be made anew: {'; '.join(changes)}"
            )
        outcomes, feature_names = _recompute_summaries(store, outcomes, theta, seeds, inputs), ()
    elif inputs.config.uses_network:
        for outcome in outcomes:
            outcome.maps = None if outcome.summary is None else read_row_maps(store, outcome.row)
        outcomes = [outcome for outcome in outcomes if outcome.maps or outcome.summary is None]
    rows = np.array([outcome.row for outcome in outcomes], int)
    return Suite(store.location, theta[rows], seeds[rows], outcomes, read_simulated_priors(store), feature_names)


def _recompute_summaries(
    store: Store, outcomes: list[Outcome], theta: np.ndarray, seeds: np.ndarray, inputs: ResolvedConfig
) -> list[Outcome]:
    """Return `outcomes` with new summaries of their maps, without those whose maps are missing from `store`."""
    kept = []
    with open_simulator_process(inputs.simulator_spec, f"{inputs.path}: the new summary") as child:
        for outcome in outcomes:
            if outcome.summary is not None:
                try:
                    maps = {name: values for name, (_, values) in store.record(f"maps/{outcome.row}")[0].items()}
                except CorruptStoreError:
                    continue
                params = inputs.config.space.get_parameter_values(theta[outcome.row])
                draws = None
                if outcome.fast is not None:
                    draws = append_derived_values(inputs, theta[outcome.row], list_distinct_draws(outcome.fast))
                outcome.maps = child.call("make_network_maps", maps, params, int(seeds[outcome.row]), draws)
                result = child.call("summarise", maps, params, int(seeds[outcome.row]), draws)
                outcome.summary, outcome.fast = result.summary, result.fast
            kept.append(outcome)
    if missing_count := len(outcomes) - len(kept):
        log.warning(
            "%d simulations of %s are left out: their maps were not kept, or are damaged", missing_count, store.location
        )
    return kept
