"""Read any chain as arrays, for plots and summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.selection import ParameterSelection, select_parameters
from lensloop.orchestrator.interpret.sources import SourceLike, load_source
from lensloop.storage.chains.names import resolve_quantity

if TYPE_CHECKING:
    from getdist import MCSamples


@dataclass(frozen=True)
class ChainSamples:
    names: list[str]
    labels: list[str]
    """LaTeX, without dollars."""
    values: np.ndarray
    """(row, name)."""
    weights: np.ndarray
    report: dict[str, Any]
    """The format, row count, burn-in and moments, as in the JSON output."""
    warnings: list[str]

    @property
    def mean(self) -> dict[str, float]:
        return dict(zip(self.names, self.report["mean"], strict=True))

    @property
    def std(self) -> dict[str, float]:
        return dict(zip(self.names, self.report["std"], strict=True))

    def to_getdist(self) -> MCSamples:
        """Return the samples as a GetDist object."""
        from getdist import MCSamples

        return MCSamples(samples=self.values, weights=self.weights, names=self.names, labels=self.labels)


def read_samples(
    source: SourceLike, params: Sequence[str] | None = None, *, burn_in: float | None = None, partial: bool = False
) -> ChainSamples:
    """Return the samples of a store or a chain, without burn-in, under the requested names.

    Args:
        source: A store, a chain's root or file, GetDist samples, or a mapping of columns.
        params: Parameter names, in any sampler's spelling. By default, those that vary independently.
        burn_in: The fraction to drop from each Markov chain. By default it is detected.
        partial: Interpret `params` as a store's names, and omit those that the chain lacks or holds fixed.
    """
    loaded = load_source(source, burn_in)
    if partial and params:
        keys = {name: loaded.columns.find_key(resolve_quantity(name)) for name in params}
        shared_keys = {name: key for name, key in keys.items() if key and loaded.is_varying(key)}
        if not shared_keys:
            raise InputError(f"{loaded.name} has no parameter in common with {', '.join(params)}")
        selection = ParameterSelection(list(shared_keys), [list(shared_keys.values())])
    else:
        selection = select_parameters(params, [loaded])
    samples = loaded.get_consistent_samples(selection.keys[0])
    report = loaded.build_report(selection.keys[0], samples)
    warnings = loaded.warnings + selection.warnings
    return ChainSamples(selection.names, selection.labels, samples.values, samples.weights, report, warnings)
