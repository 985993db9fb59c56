"""emcee's HDF5 backend."""

from pathlib import Path

import h5py
import numpy as np
from emcee.backends import HDFBackend

from lensloop.storage.chains.chain import Chain, ChainError, ChainPart, SamplerKind
from lensloop.storage.chains.formats.getdist import has_class_names, read_paramnames
from lensloop.storage.chains.tables import MAX_FILE_BYTES


def read_emcee(source: str, path: Path) -> Chain:
    """Build a chain from an emcee backend, with the parameter names of the `.paramnames` file beside it.

    Args:
        source: Identifies the chain in messages.
        path: The HDF5 file.
    """
    try:
        with h5py.File(path, "r") as file:
            groups = [name for name, group in file.items() if group is not None and "nwalkers" in group.attrs]
        if len(groups) != 1:
            raise ChainError(
                f"{path} is an HDF5 file with {len(groups)} emcee backends ({', '.join(groups) or 'none'}); expected "
                "1. Save the samples as a text table with a header, or pass them to lensloop as a dict of columns"
            )
        backend = HDFBackend(str(path), name=groups[0], read_only=True)
        walker_count, parameter_count = map(int, backend.shape)
        if not 0 < 8 * int(backend.iteration) * walker_count * parameter_count <= MAX_FILE_BYTES:
            raise ChainError(
                f"{path} is an emcee backend with {backend.iteration} steps; expected at least 1 step and at most "
                f"{MAX_FILE_BYTES // 2**30} GiB of samples"
            )
        values, log_posterior = backend.get_chain(flat=True), backend.get_log_prob(flat=True)
    except (OSError, KeyError) as error:
        raise ChainError(
            f"{path} cannot be read as an emcee backend: {error}; copy it when its run has stopped"
        ) from None
    names_path = path.with_suffix(".paramnames")
    labels, derived = read_paramnames(names_path) if names_path.exists() else ({}, frozenset[str]())
    if len(labels) != parameter_count:
        medians = ", ".join(f"{median:.3g}" for median in np.median(values, axis=0))
        raise ChainError(
            f"{path} is an emcee backend, which stores no parameter names. List its {parameter_count} parameters in "
            f"{names_path}, one on each line and in order; {len(labels)} are listed. Their medians are {medians}"
        )
    part = ChainPart(str(path), values.astype(float), np.ones(len(values)), log_posterior.astype(float), walker_count)
    names = tuple(labels)
    return Chain(source, "emcee", SamplerKind.MCMC, names, (part,), derived, labels, has_class_names(names))
