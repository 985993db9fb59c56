"""Source redshift distributions, from text, CosmoSIS two-point files, sacc files, or the Smail formula."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import (
    detect_format,
    format_names,
    open_fits,
    resolve_name,
    split_selectors,
)
from lensloop.simulators.io.redshift_columns import RedshiftTable, classify_column, extract_distributions
from lensloop.simulators.io.tables import list_tables
from lensloop.simulators.io.text import read_table, read_text_table
from lensloop.simulators.io.two_point import load_sacc
from lensloop.simulators.settings import Smail

MAX_REDSHIFT = 20.0
_SOURCE_TRACER_WORDS = ("source", "src", "shear", "wl")


def read_redshifts(locations: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return z (z,) and n(z) (bin, z), normalised to unit integrals.

    Args:
        locations: Files that each hold one or more bins. `FILE[NAME, ...]` selects a FITS extension, columns or sacc
            tracers, and `FILE[z=NAME]`, `[z_low=NAME]` or `[z_high=NAME]` declares a redshift column.
    """
    distributions, labels = [], set()
    for path, selectors in map(split_selectors, locations):
        for table, column_selectors in _read_tables(path, selectors):
            for name, z, n_of_z in extract_distributions(table, column_selectors):
                if z[-1] > MAX_REDSHIFT:
                    raise SimulatorError(
                        f"{path} reaches z = {z[-1]:g}, and the limit is {MAX_REDSHIFT:g}; "
                        "write z, then one column of n(z) for each bin"
                    )
                if (label := (path.resolve(), name, n_of_z.tobytes())) in labels:
                    raise SimulatorError(f"column {name} of {path} is listed twice; list each bin's n(z) once")
                labels.add(label)
                distributions.append((z, n_of_z))
    z = np.unique(np.concatenate([grid for grid, _ in distributions]))
    return z, _normalise_distributions(z, np.array([np.interp(z, *pair, left=0, right=0) for pair in distributions]))


def compute_smail_redshifts(bins: Sequence[Smail]) -> tuple[np.ndarray, np.ndarray]:
    """Return z (z,) and normalised n(z) (bin, z) for `bins`, up to where all have fallen to 1e-6 of their peaks."""
    z = np.linspace(0, MAX_REDSHIFT, 4001)
    n_of_z = np.array([z**smail.alpha * np.exp(-((z / smail.z0) ** smail.beta)) for smail in bins])
    end = np.flatnonzero((n_of_z > 1e-6 * n_of_z.max(axis=1, keepdims=True)).any(axis=0))[-1] + 1
    return z[:end], _normalise_distributions(z[:end], n_of_z[:, :end])


def _normalise_distributions(z: np.ndarray, n_of_z: np.ndarray) -> np.ndarray:
    return n_of_z / np.trapezoid(n_of_z, z)[:, None]


def _read_tables(path: Path, selectors: list[str]) -> list[tuple[RedshiftTable, list[str]]]:
    """Return the selected tables of `path`, each with the selectors that refer to its columns."""
    match detect_format(path):
        case "text":
            text = read_text_table(path, allow_text=True)
            for index, cells in text.text_columns.items():
                # A column of malformed numbers must not be skipped as notes.
                if malformed := next((cell for cell in cells if re.fullmatch(r"\W*\d[\d\WeE]*", cell)), None):
                    raise SimulatorError(f"{path}: column {index + 1} holds {malformed!r} as text; write plain numbers")
            table = RedshiftTable(path, text.names, text.values, text.header_lines, list(text.text_columns))
            return [(table, selectors)]
        case "NumPy":
            return [(RedshiftTable(path, *read_table(path)), selectors)]
        case "Parquet":
            return [_read_binary_table(path, selectors)]
        case "FITS":
            with open_fits(path) as hdus:
                is_sacc = any("SACCTYPE" in hdu.header for hdu in hdus)
            if not is_sacc:
                return [_read_binary_table(path, selectors)]
    return _read_sacc_tracers(path, selectors)


def _read_binary_table(path: Path, selectors: list[str]) -> tuple[RedshiftTable, list[str]]:
    """A two-point file marks each n(z) extension with NZDATA, and may hold the lenses', or several estimates."""
    tables = {key.upper(): table for key, table in list_tables(path).items()}
    candidates = [key for key, table in tables.items() if table.header.get("NZDATA")]
    candidates = candidates or [
        key for key, table in tables.items() if any(classify_column(name).startswith("z") for name in table.names)
    ]
    keys = [selector.upper() for selector in selectors if selector.upper() in tables]
    if not keys:
        if not candidates:
            raise SimulatorError(
                f"{path} holds no n(z): none of its tables ({format_names(list(tables))}) has a redshift column; "
                "give a file with z and one column of n(z) for each bin"
            )
        keys = ["NZ_SOURCE"] if "NZ_SOURCE" in candidates else candidates
        if len(keys) > 1 or "LENS" in keys[0].replace("LENSFIT", "").replace("LENSING", ""):
            raise SimulatorError(
                f"{path} holds {format_names(keys)}, and no NZ_SOURCE; "
                f'name the sources\' extension, as "{path.name}[{keys[-1]}]", or give another file'
            )
    table = tables[keys[0]]
    chunks = [np.column_stack(list(chunk.values())) for chunk in table.iter_chunks(table.names)]
    values = np.concatenate([np.empty((0, len(table.names))), *chunks])
    return RedshiftTable(path, table.names, values), [name for name in selectors if name.upper() != keys[0]]


def _read_sacc_tracers(path: Path, selectors: list[str]) -> list[tuple[RedshiftTable, list[str]]]:
    """Return the tracers in `selectors`, or else those of galaxy shear in order of mean redshift."""
    tracers = {name: tracer for name, tracer in load_sacc(path).tracers.items() if tracer.type_name == "NZ"}
    names = [resolve_name(path, "tracer", selector, list(tracers)) for selector in selectors]
    if not names:
        names = [name for name, tracer in tracers.items() if tracer.quantity == "galaxy_shear"]
        names = names or [name for name in tracers if any(word in name.lower() for word in _SOURCE_TRACER_WORDS)]
        names.sort(key=lambda name: np.dot(tracers[name].z, tracers[name].nz) / (np.sum(tracers[name].nz) or 1))
    if not names:
        raise SimulatorError(
            f"{path} marks none of its n(z) ({format_names(list(tracers))}) as galaxy_shear; "
            f'name the sources\' tracers, as "{path.name}[NAME, NAME]"'
        )
    return [
        (RedshiftTable(path, ("z", name), np.column_stack([tracers[name].z, tracers[name].nz])), ["z=z", name])
        for name in names
    ]
