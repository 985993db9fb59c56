"""Run the driver as a job on a cluster. The job's working directory holds its options and its resolved config."""

import dataclasses
import json
import logging
import secrets
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from lensloop import __version__
from lensloop.orchestrator.api import RunOptions, execute_run, log_bundle
from lensloop.orchestrator.campaign.feasibility import require_runnable_config
from lensloop.orchestrator.campaign.history import read_stored_config
from lensloop.orchestrator.campaign.work_files import find_work_directory
from lensloop.orchestrator.config.record import decode_config_record, encode_config_record
from lensloop.orchestrator.config.resolved import get_installed_versions
from lensloop.orchestrator.config_loading import ConfigSource, load_config
from lensloop.orchestrator.driver.event_loop import JOB_ID_VARIABLE
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.batch_backend.backend import stop_run_jobs
from lensloop.orchestrator.execution.ray_backend.jobs_api import connect_jobs_api
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.results import Run
from lensloop.simulators.user.sources import MAX_BUNDLE_BYTES
from lensloop.storage.reader import Store
from lensloop.storage.writer import require_empty_location

logger = logging.getLogger("lensloop")

_REQUEST_FILE, _ARRAYS_FILE = "request.json", "inputs.npz"


def submit(
    config: ConfigSource | None,
    store: Location,
    address: str,
    *,
    workers: int | None = None,
    resume: bool = False,
    simulations: int | None = None,
    retry_failed: bool = False,
    same_simulator: bool = False,
) -> str:
    """Start a run as a job, and return the job's id.

    Args:
        config: A TOML file, or a dict of its tables. None resumes the store with its own config.
        store: A path on the head node, or s3://BUCKET/PATH.
        address: The URL of the Jobs API, such as http://HEAD:8265.
        workers: Number of concurrent simulations; by default, as many as the cluster fits.
        resume: Continue the store if it exists.
        simulations: A new budget, which includes the simulations proposed so far.
        retry_failed: Rerun the failed simulations, with their seeds.
        same_simulator: Accept a change to the simulator that affects no result.
    """
    location = _make_absolute_location(store)
    options = RunOptions(location, workers, resume or config is None, simulations, retry_failed, same_simulator)
    payload: dict[str, Any] = {"version": __version__, "request": dataclasses.asdict(options)}
    arrays: dict[str, Any] = {}
    if config is not None:
        inputs = load_config(config, runs_here=False)
        if inputs.sources.functions:
            raise InputError(
                'a job cannot receive a function object; give "FILE.py:FUNCTION", or use lensloop.run with an address'
            )
        if not options.resume:
            require_runnable_config(inputs)
            if "://" not in location:  # This machine may have no credentials for a bucket.
                require_empty_location(location)
        log_bundle(inputs)
        if inputs.sources.hashes and not inputs.sources.bundle:
            logger.warning(
                "the simulator's files exceed %d MB, so each node needs them at the same path", MAX_BUNDLE_BYTES >> 20
            )
        labelled_arrays, payload["inputs"] = encode_config_record(inputs)
        payload["dimensions"] = {name: dimensions for name, (dimensions, _) in labelled_arrays.items()}
        arrays = {name: values for name, (_, values) in labelled_arrays.items()}
    job_id = f"lensloop-{secrets.token_hex(4)}"  # Ray never accepts an id twice, so a resume is a new job.
    with tempfile.TemporaryDirectory() as directory, connect_jobs_api(address) as client:
        Path(directory, _REQUEST_FILE).write_text(json.dumps(payload))
        np.savez_compressed(Path(directory, _ARRAYS_FILE), allow_pickle=False, **arrays)
        # The job uses the node's own lensloop. It is never installed by name, since it is on no package index.
        client.submit_job(job_id, "exec lensloop job", Path(directory), {JOB_ID_VARIABLE: job_id}, location)
    return job_id


def run_job() -> Run:
    """Run the job that `submit` wrote to the working directory."""
    payload = json.loads(Path(_REQUEST_FILE).read_text())
    if payload["version"] != __version__:
        raise InputError(
            f"the cluster has lensloop {__version__}, not {payload['version']}; install one version on both"
        )
    inputs = None
    if "inputs" in payload:
        with np.load(_ARRAYS_FILE) as file:
            arrays = {name: (tuple(dimensions), file[name]) for name, dimensions in payload["dimensions"].items()}
        inputs = decode_config_record(arrays, payload["inputs"] | {"versions": get_installed_versions()})
    return execute_run(RunOptions(**payload["request"]), inputs, "auto", progress=True)


def stop(job: Location, address: str | None = None) -> str:
    """Stop a run, and return its job's id, or the pattern of its Slurm jobs' names.

    Its driver first commits the results that it has received.

    Args:
        job: A Ray job's id, or a store.
        address: The URL of Ray's Jobs API. Without it, the store's Slurm jobs are cancelled.
    """
    if not address:
        store = Store(_make_absolute_location(job))
        inputs = read_stored_config(store)
        work, _ = find_work_directory(store, inputs)
        if not (inputs.config.simulator and inputs.config.simulator.slurm) and not any(work.path.glob("*/jobs")):
            raise InputError(f"{job} has no Slurm jobs; for a Ray job, give --address http://HEAD:8265")
        return stop_run_jobs(work)
    with connect_jobs_api(address) as client:
        job_id = client.find_job(str(job), _make_absolute_location(job))
        client.stop_job(job_id)
        return job_id


def logs(job: Location, address: str) -> str:
    """Return what a job has printed so far, followed by its state.

    Args:
        job: The job's id, or its store.
        address: The URL of the Jobs API.
    """
    with connect_jobs_api(address) as client:
        job_id = client.find_job(str(job), _make_absolute_location(job))
        state = client.get_job_state(job_id)  # Read first, so that the logs of a job that has ended are complete.
        return f"{client.get_job_logs(job_id).rstrip()}\nJob {job_id}: {state}".lstrip()


def _make_absolute_location(store: Location) -> str:
    """A job runs in a temporary directory, where a store with a relative path would be lost."""
    return str(store).rstrip("/") if "://" in str(store) else str(Path(store).expanduser().absolute())
