"""Read a store's configs, rows and rounds in the form that the learner takes."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lensloop.learners.data.training_set import MAX_ROWS, MAX_VALUES
from lensloop.learners.records import Record, Simulations
from lensloop.orchestrator.campaign.blinding import find_mock_round
from lensloop.orchestrator.campaign.candidate_pool import list_unused_candidates
from lensloop.orchestrator.campaign.cnn_inputs import read_cnn_inputs
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config.record import decode_config_record
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.execution.learner import DesignRequest, FitRequest
from lensloop.orchestrator.state.records import read_config, read_config_arrays, read_round_arrays
from lensloop.orchestrator.state.status import read_round_digest
from lensloop.storage.reader import Store


def read_stored_config(store: Store, index: int | None = None) -> ResolvedConfig:
    """Return one of a store's configs.

    Args:
        store: The store to read.
        index: Index in the history of configs; by default, that of the current one.
    """
    inputs = decode_config_record(*read_config_arrays(store, index))
    return inputs.with_dependencies(store.manifest.dependencies) if index is None else inputs


def read_simulations(
    store: Store, row_count: int, max_vectors: int | None = None, max_counts: Mapping[int, int] | None = None
) -> Simulations:
    """Return a store's first rows.

    Args:
        store: The store to read.
        row_count: Number of rows, all of which must have finished unless `max_counts` omits them.
        max_vectors: Thins the realisations of a large suite to about this many; None reads all.
        max_counts: For some rows, how many realisations to read. With 0, `theta` is NaN, so that the learner skips the
            row and does not count it as a failure.
    """
    theta, is_cheap = store.column("theta", 0, row_count), store.manifest.is_cheap[:row_count]
    theta[[row for row, count in (max_counts or {}).items() if not count]] = np.nan
    summary, realisations = store.summaries(0, row_count, max_vectors=max_vectors, max_counts=max_counts)
    fast = store.read_fast_values(0, row_count, max_vectors=max_vectors, max_counts=max_counts)
    return Simulations(theta, summary, realisations, is_cheap, store.column("seed", 0, row_count), fast)


def read_simulated_priors(store: Store) -> list[dict[str, Any]]:
    """Return each `[parameters]` table under which a store's rows were chosen, those of imports first.

    Args:
        store: The store to read.
    """
    config_indices = sorted({entry["config"] for entry in store.manifest.rounds if entry["size"]})
    tables = [read_config(store, index).settings["parameters"] for index in config_indices]
    return [table for entry in store.manifest.imports for table in entry["priors"]] + tables


def build_round_request(
    store: Store,
    inputs: ResolvedConfig,
    step: Step,
    skipped_rows: Sequence[int] = (),
    max_counts: Mapping[int, int] | None = None,
) -> DesignRequest | FitRequest:
    """Return the learner's request for a round. This only reads, so another thread may commit concurrently.

    Args:
        store: The store to read.
        inputs: The current config.
        step: The round to fit. Its training rows must have finished, except `skipped_rows`.
        skipped_rows: Training rows to treat as pending, even if they finish meanwhile.
        max_counts: For some training rows, how many realisations to read.
    """
    if not store.manifest.rows and step.batch_size:
        return DesignRequest(inputs.task, step.batch_size)
    previous_round = _read_previous_round(store, inputs, step)
    # The CNN needs every realisation. Other fits thin them, so a ragged suite need not be read padded.
    max_vectors = None if inputs.config.uses_network else min(MAX_ROWS, MAX_VALUES // max(store.manifest.features, 1))
    max_counts = {**(max_counts or {}), **dict.fromkeys(skipped_rows, 0)}
    simulations, maps = read_simulations(store, step.training_row_count, max_vectors, max_counts), None
    pending_rows = [*skipped_rows, *range(step.training_row_count, store.manifest.rows)]
    pending_theta, pending_seeds = (store.column(name)[pending_rows] for name in ("theta", "seed"))
    task = inputs.task
    # A simulator may fail for a seed whatever the point, and every further point with that seed would fail too.
    is_matched = (simulations.seeds == task.matched_seed) & np.isfinite(simulations.theta).all(axis=1)
    if is_matched.any() and not simulations.realisations[is_matched].any():
        task = dataclasses.replace(task, matched_seed=None)
    if task.candidates is not None:
        unused = list_unused_candidates(inputs, store.column("theta"), store.column("round") < 0)
        task = dataclasses.replace(task, candidates=unused)
    if inputs.config.uses_network:
        simulations, maps = read_cnn_inputs(store, inputs, simulations)
    return FitRequest(
        task, simulations, pending_theta, step.batch_size, previous_round, maps, inputs.feature_indices, pending_seeds
    )


def build_replay_request(store: Store, index: int) -> DesignRequest | FitRequest:
    """Return the request from which a stored round was computed.

    It differs only if results that the round used were later replaced: by an import, or by `--retry-failed`.

    Args:
        store: The store to read.
        index: The round's index.
    """
    rounds, past_store = store.manifest.rounds, copy.copy(store)
    entry = rounds[index]
    past_store.manifest = dataclasses.replace(store.manifest, rows=entry["start"], rounds=rounds[:index])
    max_counts: dict[int, int] = {}
    for later_index in reversed(range(index, len(rounds))):  # A row's first redraw tells how many realisations it had.
        if arrays := read_round_arrays(store, later_index, ["redraw_row", "redraw_start"])[0]:
            starts = zip(arrays["redraw_row"][1].tolist(), arrays["redraw_start"][1].tolist(), strict=True)
            max_counts |= {row: count for row, count in starts if row < entry["uses"]}
    # A round that met the tolerance has proposals, but gave them no rows.
    step = Step(entry["uses"], len(read_round_arrays(store, index, ["proposals"])[0]["proposals"][1]))
    inputs = read_stored_config(store, entry["config"])
    return build_round_request(past_store, inputs, step, entry.get("skipped", ()), max_counts)


def _read_previous_round(store: Store, inputs: ResolvedConfig, step: Step) -> Record | None:
    """Return the mock's final fit if the learner is frozen, or else the last fit if it was for the same task."""
    index = len(store.manifest.rounds) - 1
    if inputs.config.learner.frozen:
        index = find_mock_round(store, inputs, step.batch_size)
    elif index < 0 or not store.manifest.rounds[index]["uses"] or read_round_digest(store, index) != inputs.question:
        return None
    return Record(*read_round_arrays(store, index))
