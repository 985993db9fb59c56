"""Read and validate a config's survey and observed shear, from maps or from a catalogue."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.observation.conventions import check_conventions
from lensloop.simulators.observation.settings import CatalogueSettings
from lensloop.simulators.settings import SurveySettings
from lensloop.simulators.survey import Survey, read_shear, read_survey

MAX_SIGNAL_RMS = 0.06
"""Above the rms of one component of cosmic shear, in any pixel."""
RMS_TOLERANCE_FACTOR = 1.5


@dataclass(frozen=True)
class ObservedSurvey:
    """The result of `read_observed_survey`."""

    survey: Survey
    shear: np.ndarray | None = None
    """(bin, component, y, x) or (bin, component, pixel)."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """JSON: `conventions` for any shear, and `catalogue` for one that was gridded."""


def read_observed_survey(
    settings: SurveySettings, observation: CatalogueSettings | None, directory: str | Path, *, with_shear: bool = True
) -> ObservedSurvey:
    """Return the survey, and the observed shear if the config names any.

    Args:
        settings: The `[survey]` table.
        observation: The `[observation]` table.
        directory: The base of relative paths.
        with_shear: If false, only what a simulation needs is read and validated.
    """
    if observation and observation.catalogue:
        # Deferred because importing Numba takes 0.3 s.
        from lensloop.simulators.observation.catalogues.gridding import grid_catalogue

        gridded = grid_catalogue(settings, observation, directory)
        survey, shear, metadata = gridded.survey, gridded.shear, {"catalogue": gridded.metadata}
        if not with_shear:
            return ObservedSurvey(survey, None, metadata)
    else:
        survey, metadata = read_survey(settings, directory), {}
        if not (observation and observation.shear and with_shear):
            return ObservedSurvey(survey)
        shear = read_shear(observation, survey, directory)
        _check_shear_rms(survey, shear)
    return ObservedSurvey(survey, shear, metadata | {"conventions": check_conventions(survey, shear, observation)})


def _check_shear_rms(survey: Survey, shear: np.ndarray) -> None:
    """Raise if the rms of `shear` is far below the survey's noise, or far above noise and signal together."""
    for index, (values, counts, noise) in enumerate(zip(shear, survey.counts, survey.shape_noise, strict=True)):
        # Weighting by the counts keeps a few noisy edge pixels from dominating.
        rms = np.sqrt(np.sum(counts * values**2) / (2 * counts.sum()))
        expected = noise * np.sqrt(np.count_nonzero(counts) / counts.sum())
        if not expected / RMS_TOLERANCE_FACTOR < rms < RMS_TOLERANCE_FACTOR * np.hypot(expected, MAX_SIGNAL_RMS):
            raise SimulatorError(
                f"observation.shear: bin {index} has an rms of {rms:.3g}, where survey.shape_noise and the counts "
                f"give {expected:.3g}; give each pixel's mean ellipticity, unsmoothed, or correct those keys"
            )
