"""Read mocks for `validate`. Unlike a suite's rows they keep their order and repeats, and need no parameters."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.suites.reader import (
    NO_SEED,
    Suite,
    is_store,
    read_npz_entries,
    read_suite,
    read_table_entries,
    require_source,
)
from lensloop.simulators.io.arrays import read_array
from lensloop.simulators.io.text import read_text_table
from lensloop.storage.outcome import Outcome

MAX_MOCKS = 50_000

type MockSource = Location | ArrayLike
type _Entries = tuple[Mapping[str, np.ndarray], np.ndarray, tuple[str, ...]]
"""The (entry,) parameters and seeds by name, the (entry, [realisation,] feature) vectors, and the features' names."""


@dataclass(frozen=True)
class Mocks:
    """Data vectors in the order of their source."""

    title: str
    vectors: np.ndarray
    """(mock, feature)."""
    theta: np.ndarray | None
    """(mock, parameter): the true values of the free parameters, if the source has them."""
    groups: np.ndarray
    """(mock,): equal for the realisations of one simulation, and for equal seeds."""


def read_mocks(source: MockSource, inputs: ResolvedConfig, table_columns: Sequence[str]) -> Mocks:
    """Read and validate mocks.

    Args:
        source: A table or .npy file with one vector in each row, a suite as `import` reads it, or an array.
        inputs: The store's config.
        table_columns: The feature names of the store's imported tables, to which a header is aligned.
    """
    names, feature_count = inputs.config.space.names, len(inputs.task.observed)
    if isinstance(source, str | os.PathLike):
        title, (columns, vectors, feature_names) = os.fspath(source), _read_entries(os.fspath(source), inputs)
    else:
        title, columns, vectors, feature_names = "an array", {}, np.asarray(source, float), ()
    if not columns and vectors.shape in ((feature_count,), (feature_count, 1)):
        vectors = vectors.reshape(1, -1)
    if vectors.ndim not in (2, 3) or vectors.shape[-1] != feature_count or not vectors.size:
        raise InputError(
            f"{title} has vectors of shape {vectors.shape}; expected rows of {feature_count} values, as in the "
            f"observation. True parameters need a header that names {', '.join(names)}"
        )
    # A ragged suite is padded with realisations of NaN.
    is_present = ~np.isnan(vectors).all(-1) if vectors.ndim == 3 else np.ones((len(vectors), 1), bool)
    owner, vectors = np.nonzero(is_present)[0], vectors.reshape(-1, feature_count)[is_present.ravel()]
    if not 0 < len(vectors) <= MAX_MOCKS:
        raise InputError(f"{title} has {len(vectors):,} vectors; expected 1 to {MAX_MOCKS:,}. Split or thin it")
    theta = None
    if names[0] in columns:
        values = (columns[name].reshape(len(is_present), -1) for name in names)
        theta = np.column_stack([np.broadcast_to(column, is_present.shape)[is_present] for column in values])
    if not (is_finite := np.isfinite(vectors if theta is None else np.c_[theta, vectors]).all(1)).all():
        raise InputError(
            f"{title}: mock {np.argmin(is_finite) + 1} has a value that is missing or not finite; correct or remove it"
        )
    seeds = columns.get("seed", np.full(len(is_present), NO_SEED))[owner]
    groups = np.unique(np.c_[seeds >= 0, np.where(seeds >= 0, seeds, owner)], return_inverse=True, axis=0)[1].ravel()
    own_names = [name.casefold() for name in inputs.feature_names or ()]
    if feature_names:
        suite = Suite(title, np.empty(0), np.empty(0), [Outcome(0, vectors)], [], feature_names)
        expected_names = own_names if set(own_names) == set(feature_names) else table_columns
        vectors = np.asarray(suite.align_features(expected_names).outcomes[0].summary)
    return Mocks(title, vectors, theta, groups)


def _read_entries(source: str, inputs: ResolvedConfig) -> _Entries:
    require_source(source)
    path, space = Path(source), inputs.config.space
    if is_store(source):
        return _list_store_entries(read_suite(source, inputs), inputs)
    if path.suffix.lower() == ".npy":
        return {}, read_array(path), ()
    parameter_names = {name.casefold() for name in space.names}
    if path.suffix.lower() == ".npz":
        array_names = [name.removesuffix(".npy") for name in _list_archive(path)]
        has_truth = any(name.casefold() in parameter_names for name in array_names)
        return *read_npz_entries(path, space if has_truth else None), ()
    table = read_text_table(path, allow_text=True, allow_empty=True)
    header = [name.casefold() for name in table.names or ()]
    indices = [
        index
        for index, is_empty in enumerate(np.isnan(table.values).all(0))
        if not is_empty and header[index : index + 1] != ["seed"]
    ]
    # A header with room for the parameters is a suite's even if it misspells them, and that reader names the first.
    has_spare_columns = bool(header) and len(indices) >= len(inputs.task.observed) + len(parameter_names)
    if parameter_names & set(header) or has_spare_columns:
        return read_table_entries(path, inputs)
    columns = {"seed": table.values[:, header.index("seed")]} if "seed" in header else {}
    return columns, table.values[:, indices], tuple(header[i] for i in indices) if header and indices[1:] else ()


def _list_archive(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .npz archive; save it with numpy.savez")
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _list_store_entries(suite: Suite, inputs: ResolvedConfig) -> _Entries:
    """Return one entry for each realisation in `suite`, with its own values of the fast parameters."""
    space, points, vectors, seeds = inputs.config.space, [], [], []
    for index, (theta, seed, outcome) in enumerate(zip(suite.theta, suite.seeds, suite.outcomes, strict=True)):
        if outcome.summary is not None:
            points.append(np.tile(theta, (len(outcome.summary), 1)))
            if outcome.fast is not None:
                points[-1][:, [space.names.index(name) for name in space.fast]] = outcome.fast
            vectors.append(outcome.summary)
            seeds += [suite.seeds.max() + 1 + index if seed == NO_SEED else seed] * len(outcome.summary)
    if not vectors:
        raise InputError(f"{suite.source} has no successful simulation; expected at least one mock")
    columns = dict(zip(space.names, np.concatenate(points).T, strict=True)) | {"seed": np.array(seeds)}
    return columns, np.concatenate(vectors), suite.feature_names
