"""The jobs and node-hours of a run whose simulations are Slurm jobs."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import numpy as np

from lensloop.orchestrator.state.budget import count_unspent_rows
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.layout import Status


class JobSummary(TypedDict):
    """The key `jobs` of `status --json`."""

    queued: int | None
    """None while no driver is alive to report it, as is `running`."""
    running: int | None
    node_hours_spent: float
    node_hours_needed: float | None
    """To spend the budget; None until the cost of a simulation is known."""


def summarise_jobs(
    reader: RunReader, heartbeat: Mapping[str, Any], read_column: Callable[[str], np.ndarray]
) -> JobSummary | None:
    """Return the summary, or None if the run's config has no `[simulator.slurm]`.

    Args:
        reader: The run.
        heartbeat: The driver's last heartbeat.
        read_column: Returns the column `status`, `started` or `finished`, shape (row,).
    """
    simulator, manifest = reader.config.settings["simulator"] or {}, reader.manifest
    if not (slurm := simulator.get("slurm")):
        return None
    status, is_cheap = read_column("status"), manifest.is_cheap
    # A row's duration is the total run time of its jobs.
    node_hours = (read_column("finished") - read_column("started")) * np.where(is_cheap, 1, slurm["nodes"]) / 3600
    for entry in manifest.imports:
        node_hours[entry["start"] : entry["start"] + entry["size"]] = np.nan
    is_timed = (status != Status.PENDING) & np.isfinite(node_hours)
    activity = heartbeat.get("jobs") if heartbeat["alive"] else None
    queued_count, unfinished_node_hours = activity or (None, 0.0)

    unspent_count = 0 if manifest.finished else count_unspent_rows(manifest, reader.config.budget)
    cheap_ratio = reader.config.settings["budget"]["cheap_ratio"] if reader.config.settings["cheap_simulator"] else 0
    declared_node_hours = simulator["seconds"] * slurm["nodes"] / 3600 or np.nan
    needed = 0.0
    for mask, ratio, default in ((~is_cheap, 1, declared_node_hours), (is_cheap, cheap_ratio, 0.0)):
        if row_count := np.sum(mask & (status == Status.PENDING)) + ratio * unspent_count:
            costs = node_hours[mask & is_timed & (status == Status.DONE)]
            needed += row_count * (costs.mean() if costs.size else default)
    return JobSummary(
        queued=queued_count,
        running=len(heartbeat["running"]) if activity else None,
        node_hours_spent=float(node_hours[is_timed].sum()) + unfinished_node_hours,
        node_hours_needed=None if np.isnan(needed) else max(float(needed) - unfinished_node_hours, 0.0),
    )
