"""Other chains and stores, to draw with a posterior."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from lensloop.orchestrator.formatting.text import escape_control_characters

if TYPE_CHECKING:
    from lensloop.orchestrator.interpret.overlay import ChainSamples
    from lensloop.orchestrator.interpret.sources import SourceLike

log = logging.getLogger("lensloop")

type ChainSources = str | os.PathLike[str] | Sequence[SourceLike] | Mapping[str, SourceLike]
"""One chain or store, a sequence of them, or a mapping from titles to them."""


def assign_titles(chains: ChainSources) -> dict[str, SourceLike]:
    """Return `chains` by title. A path's title is its last component, or the whole path where that is ambiguous."""
    if isinstance(chains, Mapping):
        return dict(chains)
    sources = list(chains) if isinstance(chains, list | tuple) else [chains]
    paths = [
        PurePath(source if isinstance(source, str | os.PathLike) else f"Chain {number}")
        for number, source in enumerate(sources, 1)
    ]
    stems = [path.name.removesuffix(".txt").removesuffix(".zarr") or str(path) for path in paths]
    titles = [stem if stems.count(stem) == 1 else str(path) for stem, path in zip(stems, paths, strict=True)]
    return dict(zip(titles, sources, strict=True))


def read_overlays(chains: ChainSources, names: Sequence[str], burn_in: float | None = None) -> dict[str, ChainSamples]:
    """Read chains by title, and log their warnings.

    Args:
        chains: The chains or stores.
        names: The parameters to read. Those that a chain lacks are omitted.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
    """
    overlays = {}
    for title, source in assign_titles(chains).items():
        # Deferred so that a monitor does not load the chain readers.
        from lensloop.orchestrator.interpret.overlay import read_samples

        overlays[title] = read_samples(source, names, burn_in=burn_in, partial=True)
        for warning in overlays[title].warnings:
            log.warning("%s", escape_control_characters(warning))
    return overlays
