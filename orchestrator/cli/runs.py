"""Commands that run the loop: `run` and `resume`."""

from pathlib import Path
from typing import Any

import lensloop
from lensloop.orchestrator.cli.output import print_job_id, print_status
from lensloop.orchestrator.cli.parser import app
from lensloop.orchestrator.errors import InputError


@app.command(sort_key=1)
def run(
    config: Path,
    /,
    *,
    store: str,
    workers: int | None = None,
    address: str | None = None,
    resume: bool = False,
    plot: Path | None = None,
) -> None:
    """Run the loop to completion.

    Args:
        config: A TOML file.
        store: A new directory, or s3://BUCKET/PATH.
        workers: Number of concurrent simulations. By default, as many as the machine or the cluster fits.
        address: HOST:PORT of a running Ray cluster. By default a local Ray starts.
        resume: Continue the store if it exists, as a requeued batch job should.
        plot: Save the posterior's contours in this file.
    """
    if plot:
        from lensloop.orchestrator.config.parsing import parse_config, read_config_text
        from lensloop.orchestrator.plotting.render import require_figure_format

        require_figure_format(plot)
        if parse_config(read_config_text(config)).blind:
            raise InputError(
                f"{config} is blind, and --plot would show the values; export a plot after `lensloop unblind`"
            )
    result = lensloop.run(config, store, workers=workers, address=address, resume=resume)
    print_status(result.status())
    if plot:
        result.plot(plot)
        print(f"Contour plot: {plot.absolute()}")


@app.command(sort_key=2)
def resume(
    store: str,
    /,
    *,
    workers: int | None = None,
    address: str | None = None,
    simulations: int | None = None,
    config: Path | None = None,
    retry_failed: bool = False,
    same_simulator: bool = False,
) -> None:
    """Continue a stopped or finished run.

    Args:
        store: The run's store.
        workers: Number of concurrent simulations.
        address: HOST:PORT of a running Ray cluster, or http://HEAD:8265 to continue as a job.
        simulations: A new budget, which includes the simulations proposed so far.
        config: A config with another budget, prior or observation.
        retry_failed: Rerun the failed simulations, with their seeds.
        same_simulator: Accept a change to the simulator that affects no result.
    """
    options: dict[str, Any] = {"retry_failed": retry_failed, "same_simulator": same_simulator}
    if address and address.startswith(("http://", "https://")):
        job_id = lensloop.submit(
            config, store, address, workers=workers, resume=True, simulations=simulations, **options
        )
        print_job_id(job_id, address)
    else:
        result = lensloop.resume(
            store, workers=workers, address=address, simulations=simulations, config=config, **options
        )
        print_status(result.status())
