"""Compare the observation with one cheap simulation at a fiducial point."""

import contextlib
import importlib
import time
import tracemalloc
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

import numpy as np
from scipy import stats

from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.seeds import generate_mock_seed
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import KaiserSquires, Modes
from lensloop.simulators.lensing import LensingSimulator, SurveySimulator
from lensloop.simulators.parameters import select_model_parameters
from lensloop.simulators.settings import PowerSettings, SummarySettings
from lensloop.simulators.summaries.power import BandPowers

FIDUCIAL_VALUES = {"omega_m": 0.3, "sigma_8": 0.8}
FLAT_REALISATIONS, SPHERE_REALISATIONS = 128, 32


@dataclass(frozen=True)
class VectorComparison:
    """An observed data vector, (feature,), and simulated realisations of it."""

    names: tuple[str, ...]
    observed: np.ndarray
    simulated: np.ndarray
    """(realisation, feature)."""

    def compute_chi_squared(self) -> dict[str, float]:
        """Return the diagonal χ², its expectation, and its p-value under a gamma fit to leave-one-out χ² values."""
        count, is_variable = len(self.simulated), np.ptp(self.simulated, axis=0) > 0
        rows = self.simulated[:, is_variable]
        mean, std = rows.mean(0), rows.std(0, ddof=1)
        squares = ((rows - mean) / std) ** 2 * (count / (count - 1)) ** 2
        null = np.sum(squares * (count - 2) / np.maximum(count - 1 - squares * (count - 1) / count, 1), axis=1)
        chi_squared = float(np.sum(((self.observed[is_variable] - mean) / std) ** 2))
        p_value = stats.gamma.sf(chi_squared, null.mean() ** 2 / null.var(), scale=null.var() / null.mean())
        return {"chi_squared": chi_squared, "expected": float(null.mean()), "p_value": float(p_value)}


@dataclass(frozen=True)
class FiducialComparison:
    point: dict[str, float]
    shear: np.ndarray | None
    """The observed shear. For a mock, one realisation at its true parameters."""
    summaries: VectorComparison | None
    """None under blinding, since the observed amplitude reveals S8."""
    b_modes: VectorComparison | None
    sky_seconds: float
    """CPU time to simulate the maps."""
    row_seconds: float
    """CPU time to summarise one realisation."""
    peak_bytes: int
    map_bytes: int


def compare_with_fiducial(inputs: ResolvedConfig, simulator: SurveySimulator) -> FiducialComparison:
    """Run `simulator` once and compare with the observation of `inputs`. A lognormal model replaces a costly one."""
    config, survey = inputs.config, simulator.survey
    assert config.observation
    point = dict(config.observation.mock or _choose_fiducial_point(inputs))
    params, seed = inputs.resolve_point(point, "the fiducial point"), generate_mock_seed(config.seed)
    params = select_model_parameters(FIDUCIAL_VALUES | params, survey.bins)
    row_count = SPHERE_REALISATIONS if survey.nside else FLAT_REALISATIONS
    overrides: dict[str, object] = {"realisations": row_count + 1, "patches": min(simulator.patches, row_count)}
    cheap = LensingSimulator(
        survey,
        simulator.settings.make_preview_settings().model_copy(update=overrides),
        config.summaries or SummarySettings(),
    )
    importlib.import_module(
        "lensloop.simulators.cosmology.line_of_sight"
    )  # Excludes pyccl's import from the measurement.
    tracemalloc.start()
    start = time.process_time()
    maps = cheap.maps(params, seed)
    sky_seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    transform, bands = KaiserSquires(survey, "inverse_variance"), None
    with contextlib.suppress(SimulatorError):  # A very small survey has no default bands.
        bands = BandPowers(survey, PowerSettings())

    def compute_b_power(shear: np.ndarray) -> np.ndarray:
        return bands(cast(Modes, SimpleNamespace(e=transform(shear).b))) if bands else np.zeros(0)

    shear, vectors, powers, row_seconds = inputs.shear, [], [], 0.0
    for row, noisy in cheap.iterate_noisy_shear(maps, params, seed):
        if row == 0:
            shear = noisy.copy() if config.observation.mock is not None else shear
            continue
        start = time.process_time()
        vectors.append(cheap.summaries(noisy))
        row_seconds += (time.process_time() - start) / row_count
        if inputs.shear is not None:
            powers.append(compute_b_power(noisy))
    observed = inputs.observed if shear is None else cheap.summaries(shear)
    assert observed is not None
    summaries = None if config.blind else VectorComparison(cheap.feature_names, observed, np.array(vectors))
    b_modes = None
    if bands and inputs.shear is not None:
        b_modes = VectorComparison(bands.names, compute_b_power(inputs.shear), np.array(powers))
    map_bytes = sum(values.nbytes for values in maps.values())
    return FiducialComparison(point, shear, summaries, b_modes, sky_seconds, row_seconds, peak_bytes, map_bytes)


def _choose_fiducial_point(inputs: ResolvedConfig) -> dict[str, float]:
    """Use a normal prior's mean or FIDUCIAL_VALUES if within the prior's range, and otherwise the prior's median."""
    space = inputs.config.space
    medians = np.median(sample_prior_sobol(space, 256, 0), axis=0)
    point = {}
    for name, median in zip(space.names, medians.tolist(), strict=True):
        (low, high), normal = space.ranges[name], space.priors[name].normal
        preferred = normal[0] if normal else FIDUCIAL_VALUES.get(name, median)
        point[name] = preferred if low <= preferred <= high else median
    return point
