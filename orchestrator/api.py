"""The operations that create or change a store. The command line calls them, and `lensloop` exports them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.feasibility import require_feasible_run, require_runnable_config
from lensloop.orchestrator.campaign.work_files import prepare_work_directory
from lensloop.orchestrator.config.resolved import ResolvedConfig, get_installed_versions
from lensloop.orchestrator.config.schema.common import MAX_WORKERS
from lensloop.orchestrator.config_loading import ConfigSource, collect_sources, load_config, simulate_mock_observation
from lensloop.orchestrator.driver.event_loop import Driver
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.errors import BAD_INPUT, InputError, RunError
from lensloop.orchestrator.execution.batch_backend.backend import SlurmBackend
from lensloop.orchestrator.execution.learner import require_local_gpu
from lensloop.orchestrator.execution.protocol import ExecutorBackend
from lensloop.orchestrator.execution.ray_backend.backend import RayBackend
from lensloop.orchestrator.execution.single import simulate_point
from lensloop.orchestrator.formatting.text import escape_control_characters
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.results import Run
from lensloop.orchestrator.state.budget import count_proposed_rows
from lensloop.orchestrator.suites import manual_batches
from lensloop.orchestrator.suites.reader import inherit_source_settings, read_suite, require_source
from lensloop.storage.writer import has_store

logger = logging.getLogger("lensloop")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The arguments of `run` and `resume` other than the config. A job receives them as JSON."""

    store: str
    workers: int | None = None
    resume: bool = False
    """Whether to continue the store if it exists."""
    simulations: int | None = None
    retry_failed: bool = False
    same_simulator: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise InputError(f"workers is {self.workers}; expected a number from 1 to {MAX_WORKERS}")


def run(
    config: ConfigSource,
    store: Location,
    *,
    workers: int | None = None,
    address: str | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Run:
    """Run the loop to completion, and return its results.

    Args:
        config: A TOML file, or a dict of its tables.
        store: A new directory, or s3://BUCKET/PATH.
        workers: Number of concurrent simulations; by default, as many as the machine or the cluster fits.
        address: HOST:PORT of a running Ray cluster; by default a local one starts.
        resume: Continue the store if it exists. Otherwise an existing store is refused.
        progress: Show progress on standard error.
    """
    options = RunOptions(str(store), workers, resume)
    return execute_run(options, load_config(config, runs_here=not address), address, progress)


def resume(
    store: Location,
    *,
    workers: int | None = None,
    address: str | None = None,
    simulations: int | None = None,
    config: ConfigSource | None = None,
    retry_failed: bool = False,
    same_simulator: bool = False,
    progress: bool = True,
) -> Run:
    """Continue a stopped or finished run, and return its results.

    Args:
        store: The run's store.
        workers: Number of concurrent simulations; by default, as many as the machine or the cluster fits.
        address: HOST:PORT of a running Ray cluster; by default a local one starts.
        simulations: A new budget, which includes the simulations proposed so far.
        config: A config with another budget, prior or observation.
        retry_failed: Rerun the failed simulations, with their seeds.
        same_simulator: Accept a change to the simulator that affects no result.
        progress: Show progress on standard error.
    """
    options = RunOptions(str(store), workers, True, simulations, retry_failed, same_simulator)
    inputs = None if config is None else load_config(config, runs_here=not address)
    return execute_run(options, inputs, address, progress, must_exist=True)


def execute_run(
    options: RunOptions, inputs: ResolvedConfig | None, address: str | None, progress: bool, *, must_exist: bool = False
) -> Run:
    """Create or open a store, and drive it to completion.

    Args:
        options: The store, and how to run it.
        inputs: The config; None keeps the store's.
        address: HOST:PORT of a Ray cluster, "auto" inside a job, or None.
        progress: Show progress on standard error.
        must_exist: Raise if there is no store, instead of creating one.
    """
    backend = _select_backend(inputs, address, options.workers)
    backend.validate_address()
    is_new = not (must_exist or (options.resume and has_store(options.store)))
    if inputs and is_new:
        require_runnable_config(inputs)
        backend.validate_resources(inputs.simulator_spec)
        if not address:  # Before the store is created, since that may simulate a mock.
            require_local_gpu(inputs.config.learner.cpus, inputs.config.learner.gpus)
    with _open_campaign(
        options, inputs, is_new=is_new, runs_here=not backend.is_remote, shows_bundle=progress
    ) as campaign:
        if options.retry_failed or not campaign.manifest.finished:
            campaign.inputs.require_functions()
        work = prepare_work_directory(campaign, same_simulator=options.same_simulator)
        backend = _select_backend(campaign.inputs, address, options.workers, work.path if work else None)
        if not inputs and isinstance(backend, SlurmBackend) and not campaign.manifest.finished:
            backend.validate_address()
        if options.retry_failed:
            campaign.retry_failures()
        require_feasible_run(campaign)
        campaign.reopen_uncalibrated_run()
        with ProgressDisplay(quiet=not progress) as display:
            Driver(campaign, backend, display).run_campaign()
        if work:
            work.remove_root()
    return Run(options.store)


def _select_backend(
    inputs: ResolvedConfig | None, address: str | None, workers: int | None, work_directory: Path | None = None
) -> ExecutorBackend:
    uses_slurm = inputs and inputs.config.simulator and inputs.config.simulator.slurm
    return (SlurmBackend if uses_slurm else RayBackend)(address, workers, work_directory)


def log_bundle(inputs: ResolvedConfig) -> None:
    """Log the names of the files that a new store will contain, since users pass stores to others.

    Args:
        inputs: The store's config.
    """
    if description := inputs.sources.describe_bundle():
        logger.warning("%s", escape_control_characters(description))


def simulate(config: ConfigSource, at: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """Run one simulation without Ray. Return `summary`, shape (realisation, feature), and any maps, by name.

    Args:
        config: A TOML file, or a dict of its tables. It needs no observation or budget.
        at: The value of each free parameter.
        seed: From 0 to 2**31 - 1.
    """
    if not 0 <= seed < 2**31:
        raise InputError(f"the seed is {seed}; expected a number from 0 to 2**31 - 1")
    inputs = load_config(config, for_run=False)
    spec = dataclasses.replace(inputs.simulator_spec, table=inputs.simulator_spec.table | {"keep_maps": True})
    outcome = simulate_point(spec, inputs.resolve_point(at, "--at"), seed)
    if outcome.summary is None:
        raise RunError(f"the simulator failed: {outcome.message}\n{outcome.output}".rstrip())
    return {**(outcome.maps or {}), "summary": outcome.summary}


def propose(store: Location, out: Location, *, config: ConfigSource | None = None) -> int:
    """Write the next batch as a table, and return its row count: 0 once the run has finished.

    Args:
        store: The run's store.
        out: The table; comma-separated if it ends in .csv, otherwise space-separated.
        config: Creates the store if there is none, or else replaces its config.
    """
    with _open_manual_campaign(store, _read_optional_config(config)) as campaign:
        require_feasible_run(campaign)
        return manual_batches.write_proposals(campaign, Path(out))


def import_simulations(
    store: Location, source: Location, *, config: ConfigSource | None = None
) -> manual_batches.Imported:
    """Add simulations to a store, and return their counts.

    Args:
        store: The store to add to.
        source: A table of parameters and vectors, a .npz file, or another store.
        config: Creates the store if there is none, or else replaces its config.
    """
    require_source(str(source))
    inputs, suite = _read_optional_config(config), None
    if inputs and not has_store(store):  # A rejected source must leave no store behind.
        inputs = simulate_mock_observation(inherit_source_settings(inputs, str(source)))
        suite = read_suite(str(source), inputs)
    with _open_manual_campaign(store, inputs) as campaign:
        return manual_batches.import_suite(campaign, suite or read_suite(str(source), campaign.inputs))


def _read_optional_config(config: ConfigSource | None) -> ResolvedConfig | None:
    return None if config is None else load_config(config, runs_here=False)


def _open_manual_campaign(
    store: Location, inputs: ResolvedConfig | None
) -> contextlib.AbstractContextManager[Campaign]:
    return _open_campaign(RunOptions(str(store)), inputs, is_new=not has_store(store), runs_here=False)


@contextlib.contextmanager
def _open_campaign(
    options: RunOptions, inputs: ResolvedConfig | None, *, is_new: bool, runs_here: bool, shows_bundle: bool = True
) -> Iterator[Campaign]:
    """Yield a campaign with the requested config, and record the run's state when the block ends."""
    is_new = is_new and inputs is not None
    campaign = Campaign.create(options.store, inputs) if is_new and inputs else Campaign.open(options.store)
    state, message = "interrupted", ""
    try:
        if is_new:
            if shows_bundle:
                log_bundle(campaign.inputs)
        else:
            inputs = _resolve_resumed_config(campaign, options, inputs, runs_here)
            campaign.apply_config(inputs, same_simulator=options.same_simulator)
        yield campaign
        state = "finished" if campaign.manifest.finished else state
    except Exception as error:
        is_rejected_input = isinstance(error, BAD_INPUT) and not campaign.has_driver_started
        state, message = campaign.initial_state if is_rejected_input else ("failed", str(error))
        raise
    finally:
        campaign.close(state, message)


def _resolve_resumed_config(
    campaign: Campaign, options: RunOptions, inputs: ResolvedConfig | None, runs_here: bool
) -> ResolvedConfig:
    """Return `inputs`, or else the stored config with the simulator's current files, with the requested budget."""
    if not inputs:
        inputs = dataclasses.replace(campaign.inputs, versions=get_installed_versions())
        if inputs.sources.list_edited_files():
            inputs = collect_sources(inputs, runs_here=runs_here)
    if options.simulations is None:
        return inputs
    if options.simulations < (proposed_count := count_proposed_rows(campaign.manifest)):
        raise InputError(
            f"simulations is {options.simulations}, but {options.store} has proposed {proposed_count} simulations "
            f"already; expected a budget of at least {proposed_count}"
        )
    return inputs.with_budget(options.simulations)
