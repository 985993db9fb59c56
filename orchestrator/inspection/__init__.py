"""`lensloop inspect`: describe a survey, its observation and a run's cost, without using the budget."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.orchestrator.config_loading import ConfigSource, load_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.inspection.cost import estimate_cost
from lensloop.orchestrator.inspection.fiducial import FiducialComparison, compare_with_fiducial
from lensloop.orchestrator.inspection.text import format_inspection_lines
from lensloop.simulators.kaiser_squires import sum_pixels
from lensloop.simulators.runner import create_survey_simulator
from lensloop.simulators.settings import RenderSettings
from lensloop.simulators.survey import Survey, read_survey_mask

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    facts: dict[str, Any]
    """The object that `lensloop inspect --json` prints."""
    survey: Survey
    comparison: FiducialComparison

    def lines(self) -> list[str]:
        """Return the lines that `lensloop inspect` prints."""
        return format_inspection_lines(self.facts)

    def figure(self) -> Figure:
        """Draw the galaxy density, the E and B maps, n(z), and the observed and fiducial summaries."""
        from lensloop.orchestrator.inspection.figure import draw_inspection  # Deferred: it loads Matplotlib.

        return draw_inspection(self.survey, self.comparison)


def inspect(config: ConfigSource) -> Inspection:
    """Validate `config`, a path or a dict, as a run would, and compare its observation with one cheap simulation."""
    inputs = load_config(config)
    if not isinstance(inputs.config.simulator, RenderSettings):
        raise InputError(
            f"{inputs.path} is valid, but only a simulator with model or output has a survey to inspect; "
            "test yours with `lensloop simulate`"
        )
    assert inputs.config.survey
    simulator = create_survey_simulator(inputs.simulator_spec)
    survey, comparison = simulator.survey, compare_with_fiducial(inputs, simulator)
    footprint_deg2 = float(survey.footprint.any(axis=0).sum()) * (survey.pixel_arcmin / 60) ** 2
    mask = read_survey_mask(inputs.config.survey, Path(inputs.path).parent)
    area_deg2 = min(mask.area_deg2, footprint_deg2) if mask else footprint_deg2
    columns = (
        sum_pixels(survey.counts) / (3600 * area_deg2),
        survey.shape_noise,
        np.trapezoid(survey.n_of_z * survey.z, survey.z),
    )
    facts = {
        "grid": {"nside": survey.nside, "shape": list(survey.shape), "pixel_arcmin": survey.pixel_arcmin},
        "area_deg2": area_deg2,
        "mask_area_deg2": mask and mask.area_deg2,
        "bins": [
            dict(zip(("galaxies_per_arcmin2", "shape_noise", "mean_z"), row, strict=True))
            for row in np.transpose(columns).tolist()
        ],
        "catalogue": inputs.facts.get("catalogue"),
        "conventions": inputs.facts.get("conventions"),
        "features": len(simulator.feature_names),
        "fiducial": comparison.point,
        "b_modes": comparison.b_modes and comparison.b_modes.compute_chi_squared(),
        "summaries": comparison.summaries and comparison.summaries.compute_chi_squared(),
        "cost": estimate_cost(inputs, simulator, comparison),
    }
    return Inspection(facts, survey, comparison)
