"""Read the CNN's input maps from a store. `map_view` is imported on use, because it loads SciPy."""

import dataclasses
import logging

import numpy as np

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.records import Simulations
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.simulators.runner import create_survey_simulator
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.reader import Store

logger = logging.getLogger("lensloop")


def read_row_maps(store: Store, row: int) -> dict[str, np.ndarray]:
    """Return a finished row's clean and noisy CNN input maps by name, or an empty dict if they are corrupt.

    Args:
        store: The store to read.
        row: The row's index.
    """
    from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY

    try:
        return {
            name: values
            for name, (_, values) in store.record(f"maps/{row}", (NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY))[0].items()
        }
    except CorruptStoreError as error:
        logger.warning("simulation %d is skipped, because the CNN needs its maps: %s", row, error)
        return {}


def read_cnn_inputs(store: Store, inputs: ResolvedConfig, simulations: Simulations) -> tuple[Simulations, Maps]:
    """Return the simulations and their CNN input maps.

    A row whose maps are lost gets a NaN `theta`, so the learner skips it and does not count it as a failure.

    Args:
        store: The store to read.
        inputs: The current config, with the observed map.
        simulations: The store's first rows, in order.
    """
    from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY

    view = create_survey_simulator(inputs.simulator_spec).summaries.network_summary
    assert view and inputs.observed_map is not None
    maps_by_row = [read_row_maps(store, row) if count else {} for row, count in enumerate(simulations.realisations)]
    is_lost = (simulations.realisations > 0) & np.array([not maps for maps in maps_by_row], bool)
    simulations = dataclasses.replace(
        simulations,
        theta=np.where(is_lost[:, None], np.nan, simulations.theta),
        realisations=simulations.realisations * ~is_lost,
    )
    clean, noisy = (
        [maps.get(name, np.empty(0)) for maps in maps_by_row] for name in (NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY)
    )
    maps = Maps(clean, noisy, inputs.observed_map, view.sample_noise, view.symmetries, view.example_tile_count)
    return simulations, maps
