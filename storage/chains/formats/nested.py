"""The dead points and equally weighted samples of PolyChord and MultiNest.

anesthetic reads the same files, but requires an older pandas.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lensloop.storage.chains.chain import Chain, ChainError, ChainPart, SamplerKind
from lensloop.storage.chains.formats.getdist import has_class_names, read_paramnames, require_column_count
from lensloop.storage.chains.tables import Table, TableParser, read_table
from lensloop.storage.chains.weights import compute_nested_weights, is_complete_nested_run


class _Layout(NamedTuple):
    """File suffixes, and the number of columns after the parameters. The first of those is the log likelihood."""

    sampler: str
    suffix: str
    extra_count: int
    live_suffix: str = ""
    live_extra_count: int = 0


_LAYOUTS = (
    _Layout("PolyChord", "_dead-birth.txt", 2, "_phys_live-birth.txt", 2),
    _Layout("MultiNest", "dead-birth.txt", 4, "phys_live-birth.txt", 3),
    _Layout("MultiNest", "ev.dat", 3, "phys_live.points", 2),
    _Layout("MultiNest", "post_equal_weights.dat", 1),
)
NESTED_SUFFIXES = tuple(layout.suffix for layout in _LAYOUTS)


def find_nested_root(path: Path) -> Path | None:
    """Return the chain root of a PolyChord or MultiNest file, or None for any other file.

    Args:
        path: A file of samples.
    """
    roots = [Path(str(path).removesuffix(suffix)) for suffix in NESTED_SUFFIXES if path.name.endswith(suffix)]
    if root := next((root for root in roots if Path(f"{root}.paramnames").exists()), None):
        return root
    if roots and Path(f"{path.with_suffix('')}.paramnames").exists() and not path.name.endswith("ev.dat"):
        return path.with_suffix("")
    return roots[0] if roots and not path.name.endswith("ev.dat") else None


def has_birth_contours(table: Table) -> bool:
    """Return whether a table ends in PolyChord's two columns: the log likelihood and the birth contour.

    Args:
        table: A file of samples.
    """
    if min(table.rows.shape) < 3:
        return False
    log_likelihood, births = table.rows[:, -2:].T
    return bool((births <= log_likelihood).all() and is_complete_nested_run(log_likelihood, births))


def read_nested(source: str, table: Table, root: Path, parse_table: TableParser) -> Chain:
    """Build a chain from dead points and their live points, or from MultiNest's equally weighted samples.

    Args:
        source: Identifies the chain in messages.
        table: The dead points or the equally weighted samples.
        root: The path prefix of `.paramnames`.
        parse_table: The text table parser, for the live points.
    """
    names_path = Path(f"{root}.paramnames")
    layouts = [layout for layout in _LAYOUTS if table.path.name.endswith(layout.suffix)] or _LAYOUTS[:1]
    if not names_path.exists():
        raise ChainError(
            f"{table.path} is {layouts[0].sampler} output, which has no parameter names; "
            f"list them in {names_path}, one on each line"
        )
    labels, derived = read_paramnames(names_path)
    names = tuple(labels)
    # A MultiNest root that ends in `_` gives the same file name as PolyChord does.
    layout = next((entry for entry in layouts if table.rows.shape[1] == len(names) + entry.extra_count), layouts[0])
    require_column_count(table, names, names_path, layout.extra_count)
    rows, weights = table.rows, np.ones(len(table.rows))
    if layout.live_suffix:
        rows, weights = _weight_dead_points(table, layout, names, names_path, parse_table)
    part = ChainPart(str(table.path), rows[:, : len(names)], weights, rows[:, len(names)])
    return Chain(source, layout.sampler, SamplerKind.NESTED, names, (part,), derived, labels, has_class_names(names))


def _weight_dead_points(
    table: Table, layout: _Layout, names: tuple[str, ...], names_path: Path, parse_table: TableParser
) -> tuple[np.ndarray, np.ndarray]:
    """Return the dead points of `table` and the live points in order of likelihood, and their weights."""
    column_count, has_births = len(names) + 2, "birth" in layout.suffix
    live_path = Path(str(table.path).removesuffix(layout.suffix) + layout.live_suffix)
    rows = table.rows[:, :column_count]
    if live_path.exists() and live_path.stat().st_size:
        live = read_table(live_path, parse_table)
        require_column_count(live, names, names_path, layout.live_extra_count)
        if live.is_truncated:
            raise ChainError(f"{live_path}: the last line is truncated; copy the file again")
        rows = np.r_[rows, live.rows[:, :column_count]]
    elif layout.sampler == "MultiNest":
        raise ChainError(
            f"{table.path} holds MultiNest's dead points; copy the live points, {live_path.name}, beside it"
        )
    live_count = len(rows) - len(table.rows)
    # A finished PolyChord run lists its last live points among the dead points too.
    rows = np.unique(rows, axis=0) if has_births else rows
    rows = rows[np.argsort(rows[:, -2], kind="stable")]
    if has_births and not (rows[:, -1] <= rows[:, -2]).mean() > 0.99:
        raise ChainError(
            f"{table.path}: the birth contours exceed the log likelihoods; expected the columns of {names_path.name}, "
            "then the log likelihood and the birth contour. Use files of the same run"
        )
    births = rows[:, -1] if has_births else np.r_[np.full(live_count, -np.inf), rows[:-live_count, -2]]
    weights = compute_nested_weights(rows[:, -2], births)
    # The likelihood of a converged run has levelled off, so its last points cannot dominate.
    if (tail := weights[-max(len(weights) // 100, 1) :].sum()) > 0.1:
        raise ChainError(
            f"{table.path}: the last 1% of the points hold {tail:.0%} of the weight; expected under 10%. The file is "
            "truncated, or its run has not finished: copy it again when the run has finished"
        )
    return rows, weights
