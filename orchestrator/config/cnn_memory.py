"""Estimate and limit the memory that the CNN's input maps need."""

from typing import TYPE_CHECKING

from lensloop.orchestrator.errors import InputError

if TYPE_CHECKING:
    from lensloop.simulators.lensing import SurveySimulator

MAX_CNN_INPUT_BYTES = 16e9
"""The learner holds the maps of every simulation in memory."""


def compute_cnn_input_bytes(simulator: SurveySimulator) -> int:
    """Return the size in bytes of one simulation's CNN input maps; 0 without the summary "cnn".

    Args:
        simulator: The built-in simulator.
    """
    if not (view := simulator.summaries.network_summary):
        return 0
    return 2 * (simulator.patches + simulator.realisations) * simulator.survey.bins * view.shape[0] * view.shape[1]


def require_cnn_inputs_fit_memory(simulator: SurveySimulator, row_count: int) -> None:
    """Raise `InputError` if a run's CNN input maps would exceed `MAX_CNN_INPUT_BYTES`.

    Args:
        simulator: The built-in simulator.
        row_count: Number of simulations, cheap ones included.
    """
    if (byte_count := row_count * compute_cnn_input_bytes(simulator)) > MAX_CNN_INPUT_BYTES:
        raise InputError(
            f'the summary "cnn" would keep {byte_count / 1e9:.0f} GB of maps, and the limit is '
            f"{MAX_CNN_INPUT_BYTES / 1e9:.0f} GB; lower summaries.cnn.pixels, simulator.realisations or "
            "budget.simulations"
        )
