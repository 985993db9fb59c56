"""Published data vectors and their covariances, from CosmoSIS two-point FITS files and sacc files."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import (
    detect_format,
    format_names,
    open_fits,
    resolve_name,
    split_selectors,
    suppress_library_output,
    wrap_read_errors,
)


@dataclass(frozen=True)
class _Statistic:
    """One extension of a two-point file, or one data type of a sacc file, in the file's row order."""

    values: np.ndarray
    names: list[str]
    covariance_indices: np.ndarray | None
    """The index of each value in the file's covariance; None if that does not cover this statistic."""


def is_two_point_location(location: Path) -> bool:
    """Return whether `location`, `FILE` or `FILE[NAME, ...]`, is a sacc file or has two-point extensions."""
    path = split_selectors(location)[0]
    if (format_name := detect_format(path)) != "FITS":
        return format_name == "HDF5"
    with open_fits(path) as hdus:
        return any(hdu.header.get("2PTDATA") or "SACCTYPE" in hdu.header for hdu in hdus)


def read_two_point_vector(location: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a data vector, (feature,), and its feature names, such as `PeeE/1-2/ell=118.442`.

    Args:
        location: `FILE[NAME, ...]`, whose extensions or data types are concatenated in the order given. A file with
            one statistic needs no name.
    """
    path, selectors = split_selectors(location)
    selected = _select_statistics(path, _read_statistics(path)[0], selectors)
    values = np.concatenate([statistic.values for statistic in selected.values()])
    names = tuple(name for statistic in selected.values() for name in statistic.names)
    if (invalid := np.flatnonzero(~np.isfinite(values))).size:
        raise SimulatorError(f"{path}: {names[invalid[0]]} is {values[invalid[0]]}; expected a finite number")
    return values, names


def read_two_point_covariance(location: Path, feature_names: Sequence[str] | None = None) -> np.ndarray:
    """Return the covariance of the selected statistics, (feature, feature), with their cross-covariances.

    Args:
        location: As for `read_two_point_vector`.
        feature_names: The names of the data vector. If the selection has them all, rows are matched by name, and
            `location` needs no selector.
    """
    path, selectors = split_selectors(location)
    statistics, covariance = _read_statistics(path)
    requested_names = list(feature_names or ())
    vector_keys = list(dict.fromkeys(name.partition("/")[0] for name in requested_names))
    is_same_layout = bool(vector_keys) and set(vector_keys) <= statistics.keys()
    selected = _select_statistics(path, statistics, selectors or (vector_keys if is_same_layout else []))
    indices: dict[str, int] = {}
    for key, statistic in selected.items():
        if covariance is None or statistic.covariance_indices is None:
            raise SimulatorError(f"{path} has no covariance for {key}; give a file that has one")
        indices |= zip(statistic.names, statistic.covariance_indices, strict=True)
    if is_same_layout and (missing := [name for name in requested_names if name not in indices]):
        raise SimulatorError(
            f"{location} has no row for the feature {missing[0]}; select {', '.join(vector_keys)}, as the vector does"
        )
    assert covariance is not None
    rows = [indices[name] for name in (requested_names if is_same_layout else indices)]
    return covariance[np.ix_(rows, rows)]


def load_sacc(path: Path) -> Any:
    """Return the `sacc.Sacc` of the FITS or HDF5 file `path`."""
    with wrap_read_errors(path, "sacc"), suppress_library_output():
        import sacc  # Deferred: it loads Astropy and SciPy.

        load_file = sacc.Sacc.load_fits if detect_format(path) == "FITS" else sacc.Sacc.load_hdf5
        return load_file(str(path))


def _select_statistics(
    path: Path, statistics: dict[str, _Statistic], selectors: Sequence[str]
) -> dict[str, _Statistic]:
    available = list(statistics)
    if not available:
        raise SimulatorError(f"{path} holds no two-point data; give a file with a data vector")
    if not selectors and len(available) > 1:
        raise SimulatorError(
            f'{path} holds {format_names(available)}; name those to use, as "{path.name}[{available[-1]}]"'
        )
    keys = [resolve_name(path, "statistic", selector, available) for selector in selectors] or available
    if len(set(keys)) < len(keys):
        raise SimulatorError(f"{path}: [{', '.join(selectors)}] names a statistic twice; name each once")
    return {key: statistics[key] for key in keys}


def _read_statistics(path: Path) -> tuple[dict[str, _Statistic], np.ndarray | None]:
    """Return the statistics of `path` by name, and its whole covariance if it has one."""
    if detect_format(path) == "FITS":
        with open_fits(path) as hdus:
            if any(hdu.header.get("2PTDATA") for hdu in hdus):
                return _convert_extensions(path, hdus)
    dataset = load_sacc(path)
    statistics = {}
    for data_type in dict.fromkeys(point.data_type for point in dataset.data):
        indices = np.array([index for index, point in enumerate(dataset.data) if point.data_type == data_type])
        points = [dataset.data[index] for index in indices]
        scale_name = next((tag for tag in ("ell", "theta") if all(tag in point.tags for point in points)), None)
        prefixes = [f"{data_type}/{'-'.join(point.tracers)}" for point in points]
        names = _name_features(prefixes, scale_name, [point.tags.get(scale_name) for point in points])
        statistics[data_type] = _Statistic(np.array([point.value for point in points], float), names, indices)
    return statistics, np.asarray(dataset.covariance.dense, float) if dataset.has_covariance() else None


def _convert_extensions(path: Path, hdus: Any) -> tuple[dict[str, _Statistic], np.ndarray | None]:
    """The covariance's header gives each extension's name in NAME_i, and its first row in STRT_i."""
    matrices = {hdu.name.upper(): hdu for hdu in hdus if hdu.header.get("COVDATA")}
    matrix_hdu = matrices.get("COVMAT", next(iter(matrices.values())) if len(matrices) == 1 else None)
    covariance, blocks = None, {}
    if matrix_hdu is not None:
        covariance, header = np.array(matrix_hdu.data, float), matrix_hdu.header
        starts = {str(header[key]).upper(): int(header[f"STRT_{key[5:]}"]) for key in header["NAME_*"]}
        for name, start in starts.items():
            blocks[name] = np.arange(start, min([len(covariance), *(s for s in starts.values() if s > start)]))
    statistics = {}
    for hdu in (hdu for hdu in hdus if hdu.header.get("2PTDATA")):
        # `hdu.name` is in upper case.
        key, rows = hdu.header["EXTNAME"], hdu.data
        indices = blocks.get(key.upper())
        if indices is not None and len(indices) != len(rows):
            raise SimulatorError(
                f"{path}: {key} has {len(rows)} rows, but its block of the covariance has {len(indices)}; "
                "apply the same scale cuts to both"
            )
        prefixes = [f"{key}/{a}-{b}" for a, b in zip(rows["BIN1"], rows["BIN2"], strict=True)]
        # QUANT1 ends in F for Fourier space. KiDS's band powers declare arcmin for ANG, which holds multipoles.
        scale_name = "ell" if str(hdu.header.get("QUANT1")).endswith("F") else "theta"
        names = _name_features(prefixes, scale_name, rows["ANG"] if "ANG" in rows.names else [None] * len(rows))
        statistics[key] = _Statistic(np.array(rows["VALUE"], float), names, indices)
    return statistics, covariance


def _name_features(prefixes: Sequence[str], scale_name: str | None, scales: Sequence[float | None]) -> list[str]:
    """Append `scale_name`=SCALE to each of `prefixes`, or an index where the `scales` do not identify the rows."""
    names = [f"{p}/{scale_name}={scale:g}" for p, scale in zip(prefixes, scales, strict=True) if scale is not None]
    if len(set(names)) == len(prefixes):
        return names
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [f"{prefix}/{next(counters[prefix])}" for prefix in prefixes]
