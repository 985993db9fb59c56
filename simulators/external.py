"""The simulator of external maps: a user's convergence or shells, then the path of the built-in models."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lensloop.simulators.lensing import SurveySimulator, make_signal_generator
from lensloop.simulators.models.external.model import ExternalModel
from lensloop.simulators.models.protocol import MapRequest
from lensloop.simulators.settings import ExternalSettings


class ExternalSimulator(SurveySimulator[ExternalSettings]):
    """A `SurveySimulator` of the maps that `source` returns.

    Attributes:
        source: A function from parameters and a seed to arrays or paths, as `simulator.output` declares. Only `maps`
            needs it, so that an observation is summarised without loading the user's simulator.
    """

    model: ExternalModel
    source: Callable[[dict[str, float], int], Any]

    def _create_model(self, request: MapRequest[ExternalSettings]) -> None:
        self.model = ExternalModel(request)
        self.patches, self.size = self.model.patch_count, self.model.size

    def _sample_maps(self, params: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
        return self.model.render_output(self.source(dict(params), seed), params, make_signal_generator(seed))
