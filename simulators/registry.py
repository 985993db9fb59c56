"""The built-in map models and summaries, by the names that a config uses.

An entry names its implementation by import path, as an entry point does. Validating a config therefore imports no
numerical library, unless the config has the table of an entry with its own `settings_class`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An implementation that is imported on first use.

    Attributes:
        factory: The class or function that creates it, as "module:name".
        settings_class: Name of a pydantic model in the same module, whose fields all have defaults. It validates the
            config table that has the entry's name. None if there is no table, or if `settings.py` declares it.
    """

    factory: str
    settings_class: str | None = None

    def load_factory(self) -> Callable[..., Any]:
        """Import and return the factory."""
        return pkgutil.resolve_name(self.factory)

    def parse_table(self, table: object) -> BaseModel:
        """Return `table`, a mapping of config keys, as a validated instance of the settings class."""
        module_name = self.factory.partition(":")[0]
        return pkgutil.resolve_name(f"{module_name}:{self.settings_class}").model_validate(table)


@dataclass(frozen=True, kw_only=True)
class ModelEntry(Entry):
    """A value of `simulator.model`. Its factory takes a `MapRequest` and returns a `MapModel`.

    Attributes:
        version: Increment it whenever a change alters the model's data vectors for the same settings, parameters and
            seed. A store of another version is not resumed.
        keys: Keys of `[simulator]` that are valid only for the models that list them.
        supports_neutrinos: Whether the parameter `m_nu` may be nonzero.
        preview_model: The cheaper model that `lensloop inspect` runs instead; None to run this one.
    """

    version: int = 1
    keys: tuple[str, ...] = ()
    supports_neutrinos: bool = True
    preview_model: str | None = None


@dataclass(frozen=True, kw_only=True)
class SummaryEntry(Entry):
    """An item of `summaries.use`. Its factory takes the survey, and its table if it has one, and returns a `Summary`.

    Attributes:
        feeds_network: Whether it is a `NetworkSummary`, whose maps the learner trains the map network on.
    """

    feeds_network: bool = False


MODELS = {
    "gaussian": ModelEntry(factory="lensloop.simulators.models.random_fields:make_gaussian_model"),
    "lognormal": ModelEntry(
        factory="lensloop.simulators.models.random_fields:make_lognormal_model", keys=("shift_scale",)
    ),
    "nbody": ModelEntry(
        factory="lensloop.simulators.models.nbody.model:NbodyModel", supports_neutrinos=False, preview_model="lognormal"
    ),
}

SUMMARIES = {
    "power": SummaryEntry(factory="lensloop.simulators.summaries.power:BandPowers"),
    "peaks": SummaryEntry(factory="lensloop.simulators.summaries.peaks:PeakCounts"),
    "moments": SummaryEntry(factory="lensloop.simulators.summaries.moments:Moments", settings_class="MomentSettings"),
    "wavelet_peaks": SummaryEntry(
        factory="lensloop.simulators.summaries.wavelet_peaks:WaveletPeakCounts", settings_class="WaveletPeakSettings"
    ),
    "cdf": SummaryEntry(
        factory="lensloop.simulators.summaries.cdf:CumulativeDistribution", settings_class="CdfSettings"
    ),
    "l1_norm": SummaryEntry(factory="lensloop.simulators.summaries.l1_norm:L1Norm", settings_class="L1NormSettings"),
    "scattering": SummaryEntry(
        factory="lensloop.simulators.summaries.scattering:ScatteringTransform", settings_class="ScatteringSettings"
    ),
    "cnn": SummaryEntry(factory="lensloop.simulators.summaries.network_input:make_network_summary", feeds_network=True),
}


def is_network_summary(name: str) -> bool:
    """Return whether `name`, an item of `summaries.use`, is a summary that feeds the map network."""
    return name in SUMMARIES and SUMMARIES[name].feeds_network
