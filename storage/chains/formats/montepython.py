"""MontePython: GetDist's layout, with the names and units of CLASS, and columns divided by a scale."""

import math
import re
from dataclasses import replace
from pathlib import Path

from lensloop.storage.chains.chain import Chain, ChainError, infer_sampler_kind
from lensloop.storage.chains.formats.getdist import build_weighted_parts, read_paramnames
from lensloop.storage.chains.tables import Table, read_text

LOG_FILE_NAME = "log.param"
_ENTRY = re.compile(r"""^\s*data\.parameters\[\s*['"](.+?)['"]\s*\]\s*=\s*\[(.*?)\]""", re.MULTILINE)
_SCALED_LABEL = re.compile(r"10\^\{([+-]?\d+)\}|(\d+)~")
_DERIVED_ROLES = ("derived", "derived_lkl")


def read_montepython(source: str, tables: list[Table]) -> Chain:
    """Build a chain from MontePython's output, with each column multiplied by its scale.

    Args:
        source: Identifies the chain in messages.
        tables: The files of samples.
    """
    directory = tables[0].path.parent
    # Nested samplers write into a subdirectory of the run.
    names_path = next(
        (path for path in (directory / LOG_FILE_NAME, directory.parent / LOG_FILE_NAME) if path.exists()), None
    )
    if names_path:
        scales, derived = _read_log(names_path)
    elif names_path := next(directory.glob("*_.paramnames"), None):
        labels, derived = read_paramnames(names_path)
        scales = {name: _parse_label_scale(label) for name, label in labels.items()}
    else:
        raise ChainError(f"{source} has no names for its columns; copy the run's {LOG_FILE_NAME} to its directory")
    for name, scale in scales.items():
        if not 0 < abs(scale) < math.inf:
            raise ChainError(f"{names_path}: {name} has the scale {scale:g}; expected a finite number other than 0")
    parts = build_weighted_parts(tables, tuple(scales), names_path)
    parts = tuple(replace(part, values=part.values * list(scales.values())) for part in parts)
    return Chain(source, "MontePython", infer_sampler_kind(parts), tuple(scales), parts, derived, uses_class_names=True)


def _read_log(path: Path) -> tuple[dict[str, float], frozenset[str]]:
    """Return each column's scale, and the derived names. An entry is [start, low, high, width, scale, role, ...]."""
    columns: dict[str, tuple[int, float]] = {}
    for name, entry in _ENTRY.findall(read_text(path)):
        fields = [field.strip(" '\"\t") for field in entry.split(",")]
        try:
            role = fields[5]
            if role in _DERIVED_ROLES:
                columns[name] = (1 + _DERIVED_ROLES.index(role), float(fields[4]))
            elif float(fields[3]) != 0:
                columns[name] = (0, float(fields[4]))
        except ValueError, IndexError:
            raise ChainError(
                f"{path}: {name} is [{entry}]; expected numbers for its width and scale, then its role"
            ) from None
    ordered = sorted(columns, key=lambda name: columns[name][0])
    return {name: columns[name][1] for name in ordered}, frozenset(name for name in ordered if columns[name][0])


def _parse_label_scale(label: str) -> float:
    """Return the scale that prefixes a label, as in `10^{-2}x` or `100~x`."""
    match = _SCALED_LABEL.match(label)
    return 1.0 if not match else float(f"1e{match[1]}") if match[1] else float(match[2])
