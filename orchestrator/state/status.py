"""A run's status, from its store alone."""

from typing import Any

import numpy as np

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.state.batch_jobs import summarise_jobs
from lensloop.orchestrator.state.budget import count_imported_rows
from lensloop.orchestrator.state.failures import FailureIndex
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.state.records import CONVERGENCE_KEYS, read_config
from lensloop.orchestrator.state.verdict import compute_verdict
from lensloop.storage.layout import Status
from lensloop.storage.reader import Store

MAX_FAILURE_GROUPS = 10


def read_round_digest(store: Store, index: int) -> str:
    """Read the `fit_digest` of the config that round `index` of `store` used."""
    return read_config(store, store.manifest.rounds[index]["config"]).fit_digest


def read_current_digest(store: Store) -> str:
    """Read the `fit_digest` of the current config of `store`."""
    return read_config(store).fit_digest


def read_status(store: Store) -> dict[str, Any]:
    """Refresh `store`, and return the object that `lensloop status --json` prints."""
    heartbeat = store.heartbeat()
    store.refresh()
    state, reader, status = store.state(heartbeat), RunReader(store), store.column("status")
    manifest, latest = reader.manifest, reader.find_posterior_round()
    expensive, cheap = status[~manifest.is_cheap], status[manifest.is_cheap]
    verdict = compute_verdict(reader, state, status).to_json()
    return {
        "state": state,
        "blind": reader.is_blind,
        "unblinded": manifest.unblinded,
        "conventions": reader.config.metadata.get("conventions"),
        "message": reader.redact_text(heartbeat.get("message", "")) if state == "failed" else "",
        "stopped_by": manifest.finished,
        "round": max(reader.round_count - 1, 0),
        "simulations": {
            "done": int(np.sum(expensive == Status.DONE)),
            "failed": int(np.sum(expensive == Status.FAILED)),
            "pending": int(np.sum(expensive == Status.PENDING)),
            "running": len(heartbeat.get("running", ())) if heartbeat["alive"] else 0,
            "imported": count_imported_rows(manifest),
            "cheap": int(np.sum(cheap == Status.DONE)),
            "budget": reader.config.budget,
        },
        "workers": heartbeat.get("workers", 0) if heartbeat["alive"] else 0,
        "job": heartbeat.get("job"),
        "jobs": summarise_jobs(reader, heartbeat, store.column),
        "posterior": reader.get_constraints(latest.index) if latest and not reader.is_blind else {},
        "log_evidence": reader.read_log_evidence(latest.index) if latest else None,
        **(latest.convergence if latest else dict.fromkeys(CONVERGENCE_KEYS)),
        **verdict,
        "check": latest.fit.checks.json | verdict if latest and latest.fit else None,
        "failures": _read_failure_groups(reader, np.flatnonzero(status == Status.FAILED)),
    }


def read_check(store: Store) -> dict[str, Any]:
    """Refresh `store`, and return the object that `lensloop check --json` prints."""
    status = read_status(store)
    if not status["check"]:
        raise InputError(f"{store.location} has no posterior yet. {status['reasons'][0]}")
    return status["check"]


def _read_failure_groups(reader: RunReader, rows: np.ndarray) -> list[dict[str, Any]]:
    """Group the failed `rows`. Each group has its size, and its last row as the example."""
    if not rows.size:
        return []
    messages, index = reader.store.column("message", rows[0], rows[-1] + 1), FailureIndex()
    index.add_rows(rows.tolist(), messages[rows - rows[0]])
    groups = index.list_groups(lambda row: reader.redact_text(messages[row - rows[0]]))
    return [
        {
            "count": len(group.rows),
            "row": group.rows[-1],
            "message": group.message,
            "output": reader.read_output(group.rows[-1]),
        }
        for group in groups[:MAX_FAILURE_GROUPS]
    ]
