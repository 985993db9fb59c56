"""Estimate a run's time, memory and disk use, from one timed cheap simulation and approximate constants."""

import math

from lensloop.learners.data.batches import compute_batch_sizes
from lensloop.orchestrator.config.cnn_memory import compute_cnn_input_bytes
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.inspection.fiducial import FiducialComparison
from lensloop.simulators.lensing import SurveySimulator

# CPU seconds on one core of an AMD EPYC.
ROUND_SECONDS = 12.0
PARTICLE_STEP_SECONDS, CELL_STEP_SECONDS = 5e-8, 1e-8
SKY_PIXEL_SECONDS = 6e-8
"""Per shell."""
NETWORK_PIXEL_SECONDS = {"small": 7e-8, "resnet18": 3e-6}
"""Per map and training step."""
WORKER_BYTES, LEARNER_BYTES = 2e8, 1e9
ROUND_BYTES = 1e6


def estimate_cost(
    inputs: ResolvedConfig, simulator: SurveySimulator, comparison: FiducialComparison
) -> dict[str, float]:
    """Return the `cost` object of `lensloop inspect --json`, in CPU seconds and bytes.

    Args:
        inputs: The run's config and input data.
        simulator: The run's simulator.
        comparison: The timings and sizes of the cheap simulation.
    """
    config, budget, size = inputs.config, inputs.budget, simulator.size
    assert config.simulator
    # Drawing a row's noise takes about as long as summarising it.
    seconds = comparison.sky_seconds + 2 * simulator.realisations * comparison.row_seconds
    if size and size.box:
        nbody, pixel_count = simulator.settings.nbody, 6 * size.nside**2 * (1 - math.cos(size.radius))
        step_seconds = PARTICLE_STEP_SECONDS * size.box.particles**3 + CELL_STEP_SECONDS * size.box.mesh**3
        seconds += nbody.steps * step_seconds + SKY_PIXEL_SECONDS * simulator.settings.shells * pixel_count
    seconds = config.simulator.seconds or seconds
    round_count = len(compute_batch_sizes(budget, len(config.space.inferred))) if budget else 1
    learning_seconds = round_count * ROUND_SECONDS
    if view := simulator.summaries.network_summary:
        network = config.learner.cnn
        map_count = network.steps * network.batch * network.folds * (1 + (round_count - 1) / 3)
        pixel_count = view.example_tile_count * view.shape[1] ** 2 if view.example_tile_count else math.prod(view.shape)
        learning_seconds += map_count * pixel_count * NETWORK_PIXEL_SECONDS[network.architecture]
    vector_bytes, cnn_input_bytes = (
        8 * simulator.realisations * len(simulator.feature_names),
        compute_cnn_input_bytes(simulator),
    )
    # The store holds each data vector twice.
    row_bytes = 2 * vector_bytes + cnn_input_bytes + config.simulator.keep_maps * comparison.map_bytes
    survey_bytes = 2 * sum(array.nbytes for _, array in inputs.survey.values())
    return {
        "simulations": budget,
        "simulation_seconds": seconds,
        "learning_seconds": learning_seconds,
        "worker_bytes": size.memory_bytes if size else WORKER_BYTES + comparison.peak_bytes,
        "learner_bytes": LEARNER_BYTES + 3 * budget * (vector_bytes + cnn_input_bytes),
        "disk_bytes": budget * row_bytes + round_count * ROUND_BYTES + survey_bytes,
    }
