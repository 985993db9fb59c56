"""From a shear map to a data vector. Observed and simulated maps both take this path."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import KaiserSquires
from lensloop.simulators.registry import SUMMARIES, is_network_summary
from lensloop.simulators.settings import SummarySettings
from lensloop.simulators.summaries.protocol import NetworkSummary, Summary
from lensloop.simulators.survey import Survey

type UserFactories = Mapping[str, Callable[[Survey], Summary]]
"""The factory of each user-defined summary, by its name in `summaries.use`."""


class SummaryPipeline:
    """The concatenation of the selected summaries. Those with the same weighting share a Kaiser–Squires transform.

    Args:
        survey: Provides the geometry and the galaxy counts.
        settings: The `[summaries]` table.
        user_factories: Factories of the summaries in `settings.use` that are not built in.

    Attributes:
        by_name: The summaries, in the order of their features.
        names: The label of each feature.
        ell_max: Highest multipole that any summary uses, (bin,).
    """

    def __init__(self, survey: Survey, settings: SummarySettings, user_factories: UserFactories | None = None) -> None:
        user_factories = user_factories or {}
        self.by_name = {
            name: user_factories[name](survey) if name in user_factories else _make_summary(name, survey, settings)
            for name in settings.use
        }
        summaries = self.by_name.values()
        self.names = tuple(name for summary in summaries for name in summary.names)
        self.ell_max = np.max([summary.ell_max for summary in summaries], axis=0)
        weightings = {summary.weighting for summary in summaries}
        self._transforms = {weighting: KaiserSquires(survey, weighting) for weighting in weightings}

    @property
    def network_summary(self) -> NetworkSummary | None:
        """The summary that feeds the map network, if one is selected."""
        summaries = (summary for name, summary in self.by_name.items() if is_network_summary(name))
        return cast(NetworkSummary | None, next(summaries, None))

    def make_network_input(self, shear: np.ndarray) -> np.ndarray:
        """Return the map network's input (bin, y, x) for finite `shear` (bin, component, y, x)."""
        summary = self.network_summary
        assert summary
        return summary.make_input(self._transforms[summary.weighting](shear))

    def __call__(self, shear: np.ndarray) -> np.ndarray:
        """Return the (feature,) vector of finite `shear` (bin, component, y, x)."""
        modes = {weighting: transform(shear) for weighting, transform in self._transforms.items()}
        vectors = [summary(modes[summary.weighting]) for summary in self.by_name.values()]
        for (name, summary), vector in zip(self.by_name.items(), vectors, strict=True):
            if np.shape(vector) != (len(summary.names),):
                raise SimulatorError(
                    f"the summary {name} returned shape {np.shape(vector)}; expected ({len(summary.names)},), "
                    "one value for each of its names"
                )
        return np.concatenate(vectors, dtype=np.float64)


def _make_summary(name: str, survey: Survey, settings: SummarySettings) -> Summary:
    factory, table = SUMMARIES[name].load_factory(), settings.get_table(name)
    return factory(survey) if table is None else factory(survey, table)
