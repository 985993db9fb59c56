"""Find a run's work directory, and remove from it what the store's current state has made invalid."""

import dataclasses
import glob
import json
import logging
from pathlib import Path

import numpy as np

from lensloop.orchestrator.campaign.history import read_stored_config
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.compatibility import (
    describe_cheap_simulator_changes,
    describe_simulator_changes,
    describe_summary_changes,
)
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.batch_backend.files import RowRecord
from lensloop.orchestrator.execution.work_directory import WorkDirectory, resolve_parent_directory
from lensloop.simulators.user.tree import WORK_DIRECTORY_MARKER
from lensloop.storage.reader import Store

logger = logging.getLogger("lensloop")


def find_work_directory(store: Store, inputs: ResolvedConfig) -> tuple[WorkDirectory, int | None]:
    """Return a run's work directory, and the index of the config that last used it; None if it does not exist.

    Args:
        store: The run's store. A copy of it, or a new store at the same path, has another work directory.
        inputs: The store's current config.
    """
    location = str(store.location).rstrip("/")
    is_local = "://" not in location
    location = str(Path(location).resolve()) if is_local else location
    parent = Path(location if is_local else inputs.path).parent
    if inputs.config.simulator and (setting := inputs.config.simulator.work_directory):
        parent = resolve_parent_directory(Path(inputs.path).parent, setting)
    root = WorkDirectory.get_root(parent, Path(location).name, [location, store.manifest.created])
    try:
        state = json.loads((root / WORK_DIRECTORY_MARKER).read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return WorkDirectory(root / "0"), None
    except OSError as error:
        raise InputError(f"cannot read {root}: {error.strerror}; continue as its owner, or delete it") from None
    return WorkDirectory(root / str(state["generation"])), state["config"]


def prepare_work_directory(state: CampaignState, *, same_simulator: bool) -> WorkDirectory | None:
    """Return the work directory, holding only files that are valid for pending rows; None if the run needs none.

    Args:
        state: The run, with its current config.
        same_simulator: The user's declaration that changes to the simulator affect no result.
    """
    inputs, manifest = state.inputs, state.manifest
    work, config_index = find_work_directory(state.store, inputs)
    simulator = inputs.config.simulator
    if config_index is None and not (simulator and (simulator.checkpoint or simulator.slurm)):
        return None
    if config_index is None:
        _warn_of_earlier_runs(work)
    valid_rows = state.pending_rows
    if config_index is not None and config_index != manifest.configs - 1 and not same_simulator:
        previous = read_stored_config(state.store, min(config_index, manifest.configs - 1))
        if changes := describe_simulator_changes(previous, inputs):
            if work.list_rows():
                logger.warning("%s, so the unfinished simulations start again", "; ".join(changes))
            work = WorkDirectory(work.root / str(int(work.path.name) + 1))
        elif describe_summary_changes(previous, inputs):  # The checkpoints are still valid.
            work.remove_paths([RowRecord.read(work, row).directory for row in work.list_rows()])
        if describe_cheap_simulator_changes(previous, inputs):
            valid_rows = valid_rows[~manifest.is_cheap[valid_rows]]
    work.remove_paths([path for path in work.root.glob("*/") if path != work.path])
    work.remove_rows(np.setdiff1d(np.array(work.list_rows(), int), valid_rows).tolist())
    for record in (RowRecord.read(work, row) for row in work.list_rows()):
        if (files := record.job_files) and not (simulator and simulator.slurm) and not files.is_revoked():
            raise InputError(
                f"{state.store.location} has Slurm jobs, and {inputs.path} has no [simulator.slurm]; resume with a "
                f"config that has it, or first run `lensloop stop {state.store.location}`"
            )
        if files and same_simulator:
            dataclasses.replace(record, has_other_files=True).save()
    work.create({"generation": int(work.path.name), "config": manifest.configs - 1})
    return work


def _warn_of_earlier_runs(work: WorkDirectory) -> None:
    """Warn if a deleted store of the same name has left a work directory, since its jobs may still be spending."""
    store_name = work.root.name.rsplit(".", 2)[0]
    for path in work.root.parent.glob(f"{glob.escape(store_name)}.{'?' * len(work.run_id)}.work"):
        logger.warning("%s belongs to another store of this name; deleting it frees its files and ends its jobs", path)
