"""Numeric arrays from .npy and FITS files."""

import warnings
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError

MAX_VALUES = 2**25
FITS_ENDINGS = (".fits", ".fit", ".fts", ".fits.gz", ".fits.fz")


def require_file(path: Path) -> None:
    """Raise `SimulatorError` unless `path` is a regular file."""
    if not path.is_file():
        raise SimulatorError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; correct the path")


def read_array(path: Path) -> np.ndarray:
    """Return the array of the .npy file `path`, or the only image of a FITS file, as float64. Nothing is unpickled."""
    require_file(path)
    name = path.name.lower()
    if not name.endswith((".npy", *FITS_ENDINGS)):
        raise SimulatorError(f"{path} is neither .npy nor .fits; save the map in one of those formats")
    try:
        # Mapping the file lets the size be refused before anything is read.
        array = np.lib.format.open_memmap(path, mode="r") if name.endswith(".npy") else _read_fits_image(path)
    except SimulatorError:
        raise
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise SimulatorError(f"{path} cannot be read ({error}); save it again as a plain array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise SimulatorError(f"{path} holds values of type {array.dtype}; expected real numbers")
    _check_size(path, array.shape)
    return np.array(array, dtype=np.float64, order="C")


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if np.prod(shape, dtype=float) > MAX_VALUES:
        raise SimulatorError(f"{path} has shape {shape}, and the limit is {MAX_VALUES:,} values; use a smaller array")


def _read_fits_image(path: Path) -> np.ndarray:
    # Astropy takes a third of a second to load, which workers need not pay.
    from astropy.io import fits

    with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=False) as hdus:
        images = [hdu for hdu in hdus if hdu.is_image and hdu.shape]
        if len(images) != 1:
            raise SimulatorError(f"{path} holds {len(images)} images; save each map as the only image of its file")
        _check_size(path, images[0].shape)
        return images[0].data
