"""The files and arrays of an external simulation: convergence maps, and matter shells in several layouts."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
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
    wrap_read_errors,
)
from lensloop.simulators.io.healpix import is_healpix_file, read_healpix_table
from lensloop.simulators.io.text import read_text_table

GOWER_STREET_TABLE = "z_values.txt"
MAX_SHELL_COUNT = 2000
_EDGE_TOLERANCE = 1e-4
"""In redshift. Published tables round their edges."""
_SHELLS_REMEDY = 'return {"delta": maps, "z_edges": edges}, or the path of a .npz file or a Gower Street directory'


@dataclass(frozen=True)
class ExternalMap:
    """One map as its source stores it.

    Attributes:
        values: (pixel,) on HEALPix, or (y, x).
        is_nested: Whether a header or a selector declares NESTED order; None if nothing declares the order.
    """

    values: np.ndarray
    is_nested: bool | None = None


@dataclass(frozen=True)
class ShellStack:
    """Contiguous top-hat shells whose maps have not been read.

    Attributes:
        z_edges: Increasing redshifts of the boundaries, (shell + 1,).
        indices: The shell of each item of `maps`, counted from the observer, (shell,).
        maps: Arrays or paths, for `read_maps`. They can be iterated once.
        are_counts: Whether the maps hold particle counts instead of overdensities.
    """

    z_edges: np.ndarray
    indices: np.ndarray
    maps: Iterable[Any]
    are_counts: bool = False


def open_shells(output: Any) -> ShellStack:
    """Return the shells of `output`: a mapping with `delta` and `z_edges`, or the path of a file or a directory."""
    if isinstance(output, str | os.PathLike):
        path = Path(output)
        return _open_gower_street(path) if path.is_dir() else _open_archive(path)
    if not isinstance(output, Mapping) or not {"delta", "z_edges"} <= output.keys():
        received = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        raise SimulatorError(f'output = "shells", but the simulator returned {received}; {_SHELLS_REMEDY}')
    if isinstance(output["delta"], str) or not isinstance(output["delta"], Iterable):
        raise SimulatorError(f"delta is {output['delta']!r:.80}; expected one HEALPix array or path for each shell")
    return _stack_between_edges(output["z_edges"], output["delta"])


def read_maps(source: Any) -> list[ExternalMap]:
    """Return the maps of `source`: an array, a path, or a list of those. Nothing is unpickled.

    A path may select the columns of a FITS table or the array of a .npz file, or declare the order of a .npy file, as
    `FILE[NAME]` or `FILE[NESTED]`.
    """
    if isinstance(source, list | tuple) and not any(isinstance(item, float | int | list) for item in source[:1]):
        return [item for part in source for item in read_maps(part)]
    if not isinstance(source, str | os.PathLike):
        return _split_array(np.asarray(source), None)
    path, selectors = split_selectors(Path(source))
    if is_healpix_file(path):
        table = read_healpix_table(path, selectors)
        if table.pixels is not None and len(table.pixels) < 12 * table.nside**2:
            raise SimulatorError(f"{path} covers part of the sky; expected a full-sky map")
        values = table.values if table.pixels is None else table.values[:, np.argsort(table.pixels)]
        return [ExternalMap(row, table.is_nested) for row in values]
    orderings = [selector.upper() for selector in selectors if selector.upper() in ("RING", "NEST", "NESTED")]
    names = [selector for selector in selectors if selector.upper() not in orderings]
    return _split_array(_read_array(path, names), orderings[0] != "RING" if orderings else None)


def get_full_sky_nside(pixel_count: int) -> int | None:
    """Return the nside of a HEALPix map with `pixel_count` pixels, or None if there is none."""
    nside = math.isqrt(pixel_count // 12)
    return nside if nside and 12 * nside**2 == pixel_count else None


def _split_array(array: np.ndarray, is_nested: bool | None) -> list[ExternalMap]:
    if array.dtype.kind not in "iuf" or not 1 <= array.ndim <= 3 or not array.size:
        raise SimulatorError(
            f"a map has shape {array.shape} and type {array.dtype}; expected real numbers, as (pixel,), (bin, pixel), "
            "(y, x) or (bin, y, x)"
        )
    # A flat map that is 30 times wider than high would be mistaken for HEALPix rows, and no simulation makes one.
    is_stack = array.ndim == 3 or (array.ndim == 2 and array.shape[1] > 30 * len(array))
    return [ExternalMap(values, is_nested) for values in (array if is_stack else [array])]


def _read_array(path: Path, names: list[str]) -> np.ndarray:
    if (format_name := detect_format(path)) == "FITS":
        with open_fits(path) as hdus:
            images = [hdu.data for hdu in hdus if hdu.is_image and hdu.shape]
            if len(images) != 1:
                raise SimulatorError(f"{path} holds {len(images)} images; expected one image, or a HEALPix table")
            return np.array(images[0])
    if format_name != "NumPy" and not zipfile.is_zipfile(path):
        raise SimulatorError(f"{path} is not a FITS, .npy or .npz file; save the map in one of those formats")
    with wrap_read_errors(path, "a NumPy file"):
        if format_name == "NumPy":
            return np.load(path)
        with np.load(path) as archive:
            default_name = archive.files[0] if len(archive.files) == 1 else "kappa"
            return archive[resolve_name(path, "array", names[0] if names else default_name, archive.files)]


def _stack_between_edges(z_edges: Any, maps: Iterable[Any]) -> ShellStack:
    edges = np.asarray(z_edges)
    is_list = edges.dtype.kind in "iuf" and edges.ndim == 1 and len(edges) > 1
    if not is_list or not ((np.diff(edges) > 0).all() or (np.diff(edges) < 0).all()):
        raise SimulatorError(
            f"z_edges is {np.array2string(edges, threshold=8)}; expected the redshifts of the shells' boundaries, "
            "one more than there are shells, in increasing or decreasing order"
        )
    return _stack_ranges(np.minimum(edges[:-1], edges[1:]), np.maximum(edges[:-1], edges[1:]), maps, False)


def _stack_ranges(near: np.ndarray, far: np.ndarray, maps: Iterable[Any], are_counts: bool) -> ShellStack:
    """Return the stack of `maps`, whose boundaries have the redshifts `near` and `far`, each (shell,)."""
    if len(near) > MAX_SHELL_COUNT:
        raise SimulatorError(f"there are {len(near):,} shells, and the limit is {MAX_SHELL_COUNT:,}; merge them")
    order = np.argsort(near)
    near, far = near[order].astype(float), far[order].astype(float)
    if not (near[0] > -_EDGE_TOLERANCE and far[-1] <= 1100):
        raise SimulatorError(
            f"the shells extend from z = {near[0]:g} to {far[-1]:g}; expected redshifts, not distances"
        )
    if (gaps := np.flatnonzero(~(np.abs(near[1:] - far[:-1]) <= _EDGE_TOLERANCE))).size:
        raise SimulatorError(
            f"a shell ends at z = {far[gaps[0]]:g}, and the next starts at {near[gaps[0] + 1]:g}; expected contiguous "
            "shells. Restore the missing file, or correct the redshifts"
        )
    return ShellStack(np.r_[max(near[0], 0), far], np.argsort(order), maps, are_counts)


def _open_gower_street(directory: Path) -> ShellStack:
    """Open `NAME.STEP.lightcone.npy` for the steps of `z_values.txt`. Early steps have no complete file."""
    if not (directory / GOWER_STREET_TABLE).is_file():
        raise SimulatorError(f"{directory} has no {GOWER_STREET_TABLE}; expected one unpacked Gower Street simulation")
    table = read_text_table(directory / GOWER_STREET_TABLE)
    names = table.names or ()
    steps, near, far = (
        table.values[:, names.index(resolve_name(table.path, "column", name, names))]
        for name in ("Step", "z_near", "z_far")
    )
    paths = {path.name.split(".")[-3]: path for path in directory.glob("*.[0-9][0-9][0-9][0-9][0-9].lightcone.npy")}
    if not (rows := [row for row, step in enumerate(steps) if f"{step:05.0f}" in paths]):
        raise SimulatorError(f"{directory} has no file such as run.{steps[-1]:05.0f}.lightcone.npy; unpack them all")
    return _stack_ranges(near[rows], far[rows], [paths[f"{steps[row]:05.0f}"] for row in rows], True)


def _open_archive(path: Path) -> ShellStack:
    """Open a .npz file with `delta` and `z_edges`, or with CosmoGrid's `shells` and `shell_info`."""
    if not zipfile.is_zipfile(path):
        problem = "is not a .npz file; if it is a tar archive, unpack it" if path.exists() else "does not exist"
        raise SimulatorError(f"{path} {problem}. Expected the shells of one simulation")
    with wrap_read_errors(path, "a .npz file"), np.load(path) as archive:
        if {"delta", "z_edges"} <= set(archive.files):
            return _stack_between_edges(archive["z_edges"], _iterate_rows(path, "delta"))
        if {"shells", "shell_info"} <= set(archive.files):
            shell_info = archive["shell_info"]
            return _stack_ranges(shell_info["lower_z"], shell_info["upper_z"], _iterate_rows(path, "shells"), True)
        raise SimulatorError(
            f"{path} holds {format_names(archive.files)}; expected delta and z_edges, or shells and shell_info"
        )


def _iterate_rows(path: Path, name: str) -> Iterator[np.ndarray]:
    """Yield the rows of the array `name` of a .npz file. `numpy.load` would decompress them all at once: 14 GB."""
    try:
        with (
            wrap_read_errors(path, "a .npz file"),
            zipfile.ZipFile(path) as archive,
            archive.open(f"{name}.npy") as file,
        ):
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, is_fortran_order, dtype = read_header(file)
            if len(shape) != 2 or is_fortran_order or dtype.hasobject:
                raise SimulatorError(
                    f"{path}: {name} has shape {shape} and type {dtype}; expected numbers as (shell, pixel), in C order"
                )
            for _ in range(shape[0]):
                yield np.frombuffer(file.read(shape[1] * dtype.itemsize), dtype, shape[1])
    except zipfile.BadZipFile as error:
        raise SimulatorError(f"{path} is corrupt ({error}); copy it again") from None
