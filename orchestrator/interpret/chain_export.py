"""Write samples of a store's parameters as a GetDist chain."""

import re
from pathlib import Path

import numpy as np

from lensloop.learners.analysis.mode import compute_log_posterior
from lensloop.learners.posterior.stored import Posterior
from lensloop.orchestrator.interpret.likelihood import read_likelihood
from lensloop.orchestrator.paths import Location, prepare_output_path
from lensloop.orchestrator.state.reader import RunReader


def export_posterior(reader: RunReader, root: Location, sample_count: int) -> None:
    """Write `sample_count` equally weighted draws from the latest posterior of `reader` to the files `root`.*."""
    posterior = reader.read_posterior(names=("samples", "grid_edges", "grid_mass"))
    values = posterior.sample(sample_count, 0)
    # A long chain repeats the stored samples.
    parameters, indices = np.unique(values[:, : len(posterior.space.inferred)], axis=0, return_inverse=True)
    log_posterior = compute_log_posterior(read_likelihood(reader), parameters)[indices]
    write_getdist_chain(root, posterior, values, np.ones(sample_count), log_posterior)


def write_getdist_chain(
    root: Location, posterior: Posterior, values: np.ndarray, weights: np.ndarray, log_posterior: np.ndarray
) -> None:
    """Write ROOT.txt, ROOT.paramnames and ROOT.ranges.

    Args:
        root: The files' path without the extension.
        posterior: Gives the names, labels and priors.
        values: (row, reported parameter).
        weights: (row,).
        log_posterior: (row,), up to a constant. GetDist's second column holds its negative.
    """
    paramnames, ranges = [], []
    for name, label, (low, high) in zip(posterior.names, posterior.labels, posterior.get_ranges(values), strict=True):
        # GetDist splits lines on white space, reads * as "derived", and treats ? as a wildcard.
        column = re.sub(r"[\s*?]", "_", name)
        paramnames.append(f"{column}{'' if name in posterior.space.inferred else '*'}\t{label}\n")
        ranges.append(f"{column}\t{low!r}\t{high!r}\n")
    with prepare_output_path(f"{root}.txt") as path:
        np.savetxt(path, np.column_stack([weights, -log_posterior, values]), fmt="%.15g")
        Path(f"{root}.paramnames").write_text("".join(paramnames), "utf-8")
        Path(f"{root}.ranges").write_text("".join(ranges), "utf-8")
