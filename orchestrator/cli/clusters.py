"""Commands for Ray clusters and their jobs: `submit`, `logs`, `stop` and `node`."""

import signal
import sys
from pathlib import Path

import lensloop
from lensloop.orchestrator.cli.output import print_job_id, print_status
from lensloop.orchestrator.cli.parser import app


@app.command(sort_key=20)
def submit(config: Path, /, *, store: str, address: str, workers: int | None = None, resume: bool = False) -> None:
    """Start a run as a Ray job, and return.

    Args:
        config: A TOML file. It is shipped with its data and the simulator's files.
        store: A path on the head node, or s3://BUCKET/PATH.
        address: The Jobs API, such as http://HEAD:8265.
        workers: Number of concurrent simulations. By default, as many as the cluster fits.
        resume: Continue the store if it exists.
    """
    print_job_id(lensloop.submit(config, store, address, workers=workers, resume=resume), address)


@app.command(sort_key=21)
def logs(job: str, /, *, address: str) -> None:
    """Print what a job has printed, and its state.

    Args:
        job: The job's id, or its store.
        address: The URL of the Jobs API.
    """
    print(lensloop.logs(job, address))


@app.command(sort_key=22)
def stop(job: str, /, *, address: str | None = None) -> None:
    """Stop a Ray job, or cancel a run's Slurm jobs. The run can be resumed.

    Args:
        job: A Ray job's id, or a store.
        address: The URL of Ray's Jobs API. Leave it out for Slurm jobs.
    """
    print(f"Asked job {lensloop.stop(job, address)} to stop.")


@app.command(sort_key=23)
def node(
    *,
    host: str | None = None,
    join: str | None = None,
    port: int = 6379,
    jobs_port: int = 8265,
    cpus: int | None = None,
    gpus: int | None = None,
    memory_gb: float | None = None,
) -> None:
    """Run one node of a Ray cluster, until it is stopped. It needs RAY_AUTH_TOKEN.

    Args:
        host: The address at which other nodes reach this one. A head's default is loopback.
        join: HOST:PORT of the head. Without it, this node is the head.
        port: The head's port; 6379 by default, and 0 for any.
        jobs_port: The port of the head's Jobs API; 8265 by default, and 0 for none.
        cpus: The CPUs to offer. By default, all.
        gpus: The GPUs to offer. By default, all.
        memory_gb: The memory to offer, in GB.
    """
    from lensloop.orchestrator.execution.ray_backend.node import NodeOptions, serve_node

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    memory_bytes = int(memory_gb * 1e9) if memory_gb else None
    serve_node(NodeOptions(host, join, port, None if join else jobs_port or None, cpus, gpus, memory_bytes))


@app.command(show=False)
def job() -> None:
    """Run a submitted job; this is its entry point."""
    from lensloop.orchestrator.jobs import run_job

    print_status(run_job().status())
