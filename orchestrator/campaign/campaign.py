"""Every write to a run: its creation, configs, rounds, results and final state."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from lensloop.learners.checks.verdict import may_stop_early
from lensloop.learners.records import Record
from lensloop.orchestrator.campaign.candidate_pool import require_enough_candidates
from lensloop.orchestrator.campaign.history import build_round_request, read_stored_config
from lensloop.orchestrator.campaign.reconfiguration import plan_config_change
from lensloop.orchestrator.campaign.redraws import plan_redraws
from lensloop.orchestrator.campaign.schedule import Schedule, Step, build_schedule
from lensloop.orchestrator.campaign.state import CampaignState
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.seeds import generate_matched_seed, generate_row_seeds
from lensloop.orchestrator.config_loading import simulate_mock_observation
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.learner import Learner
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.reader import RunReader
from lensloop.storage.layout import Origin, Status
from lensloop.storage.outcome import Outcome
from lensloop.storage.writer import Writer, require_empty_location, require_writable_location

logger = logging.getLogger("lensloop")

REPLAN_WORKER_RATIO = 2
"""A schedule is replaced for this many times its workers. Its lag absorbs smaller changes, which so alter no result."""


class Campaign(CampaignState):
    """A run that is open for writing. It holds the store's lease from `create` or `open` until `close`."""

    has_driver_started = False
    """Until a driver has started, invalid input leaves the run's recorded state unchanged."""

    @classmethod
    def create(cls, location: Location, inputs: ResolvedConfig) -> Self:
        """Create a store, after simulating the mock observation if the config has one.

        Args:
            location: A new directory, or an S3 URL.
            inputs: The run's config.
        """
        require_empty_location(location)
        require_writable_location(location)
        if inputs.config.learner.frozen:
            raise InputError(
                f"{inputs.path}: learner.frozen is for `resume --config`, after a run on a mock; remove it"
            )
        require_enough_candidates(inputs)
        inputs, space = simulate_mock_observation(inputs), inputs.config.space
        return cls(
            Writer.create(location, space.names, inputs.budget, encode_config_record(inputs), space.fast), inputs
        )

    @classmethod
    def open(cls, location: Location) -> Self:
        """Open an existing store, and log each repair that it needed.

        Args:
            location: The store's directory or S3 URL.
        """
        writer = Writer.open(location)
        with writer.close_on_error():
            for repair in writer.repairs:
                logger.warning("%s: %s", writer.location, repair)
            return cls(writer, read_stored_config(writer))

    def close(self, state: str = "interrupted", message: str = "") -> None:
        """Release the lease.

        Args:
            state: The state to record: "finished", "interrupted" or "failed".
            message: The cause of a failure.
        """
        self._writer.close(state, message)

    @property
    def initial_state(self) -> tuple[str, str]:
        """The state and message that the store recorded before it was opened."""
        return self._writer.lease.previous_state

    @property
    def lease_error(self) -> BaseException | None:
        """The error that stopped the heartbeat, if any."""
        return self._writer.lease.failure

    def set_retry_condition(self, should_retry: Callable[[], bool]) -> None:
        """Retry the store's failed reads and writes, heartbeats included, while a condition holds.

        Args:
            should_retry: Any thread may call it, after each failed attempt.
        """
        self._writer.backend.retry_policy.should_retry = lambda _: should_retry()

    def publish_activity(self, activity: dict[str, Any]) -> None:
        """Set what the next heartbeats tell monitors.

        Args:
            activity: JSON values under the keys `workers`, `running`, `learning` and `job`.
        """
        self._writer.lease.activity = activity

    def apply_config(self, inputs: ResolvedConfig, *, same_simulator: bool) -> None:
        """Make a config the current one. Raise `InputError` if the existing simulations are not valid under it.

        Args:
            inputs: The new config.
            same_simulator: The user's declaration that changes to the simulator affect no result.
        """
        if not (planned := plan_config_change(self, inputs, same_simulator=same_simulator)):
            self.inputs = self.inputs.with_functions(inputs.sources.functions)
            return
        if planned.retries_failures:
            self.retry_failures()
        self._writer.add_config(
            *encode_config_record(planned.inputs),
            schedule=planned.schedule,
            finished=planned.stop_reason,
            held=planned.held_rows,
            dependencies=planned.inputs.sources.dependencies,
        )
        self.inputs = planned.inputs

    def ensure_schedule(self, worker_count: int) -> None:
        """Commit a schedule if the store has none, or if its remaining batches were planned for far fewer workers.

        Args:
            worker_count: Number of concurrent simulations to plan for.
        """
        schedule = self.manifest.schedule
        if not schedule or (worker_count >= REPLAN_WORKER_RATIO * schedule["workers"] and self.unspent_budget):
            self._writer.update_manifest(schedule=self._build_schedule(self.manifest.rows, worker_count))

    def replace_steps(self, steps: Sequence[Step]) -> None:
        """Replace the remaining rounds of the schedule, as a fixed design requires.

        Args:
            steps: The rounds, ending with the final fit.
        """
        assert self.manifest.schedule
        self._writer.update_manifest(schedule=self.manifest.schedule | {"steps": steps})

    def reserve_rows(self) -> None:
        """Preallocate the rows that future rounds will propose."""
        self._writer.reserve_rows(self.manifest.rows + self.unproposed_row_count)

    def fit_round(self, step: Step, learner: Learner, skipped_rows: Sequence[int] = ()) -> Record:
        """Return the record of a round. This only reads the store, so another thread may commit concurrently.

        Args:
            step: The round to fit. Its training rows must have finished, except `skipped_rows`.
            learner: Runs the fit.
            skipped_rows: Training rows to treat as pending.
        """
        return learner.run_request(build_round_request(self.store, self.inputs, step, skipped_rows))

    def add_round(self, step: Step, record: Record, skipped_rows: Sequence[int] = ()) -> None:
        """Commit a round, and append its proposals as pending rows unless the tolerance is met.

        Args:
            step: The first remaining step of the schedule, extended by any rows that replace stragglers.
            record: The learner's result, with `proposals` of shape (step.batch_size, parameter).
            skipped_rows: Those passed to `fit_round`.
        """
        manifest, config = self.manifest, self.inputs.config
        assert manifest.schedule and config.budget
        schedule = manifest.schedule | {"steps": manifest.schedule["steps"][1:]}
        theta = record.arrays["proposals"][1] if step.batch_size else np.empty((0, len(manifest.parameters)))
        check, tolerance = record.attrs.get("check"), config.budget.tolerance
        if step.batch_size and tolerance and check and may_stop_early(check, tolerance):
            theta, schedule = theta[:0], schedule | {"steps": [(manifest.rows, 0)], "ending": "tolerance"}
        seeds = generate_row_seeds(config.seed, len(theta), self.columns["seed"][: manifest.rows])
        if "proposal_matched" in record.arrays:
            seeds[record.arrays["proposal_matched"][1][: len(theta)] > 0] = generate_matched_seed(config.seed)
        # A design's first points are the most evenly spread, so they go to the expensive simulator.
        expensive_count = len(theta) // (1 + config.cheap_ratio)
        self._writer.add_round(
            record.arrays | (plan_redraws(self, record, step.training_row_count) if len(theta) else {}),
            record.attrs,
            step.training_row_count,
            np.roll(theta, -expensive_count, axis=0),
            seeds,
            len(theta) - expensive_count,
            skipped_rows,
            schedule=schedule,
            finished=None if step.batch_size else schedule["ending"],
        )

    def record_dependencies(self, dependencies: dict[str, dict[str, str]]) -> None:
        """Commit the files that the simulator has read, if they differ from those in the manifest.

        Args:
            dependencies: Digests, by stage and file name.
        """
        if dependencies != self.manifest.dependencies:
            self._writer.update_manifest(dependencies=dependencies)

    def commit_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Store results durably.

        Args:
            outcomes: Results of pending rows.
        """
        self._writer.commit_results(outcomes)

    def extend_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Store more realisations of finished rows.

        Args:
            outcomes: Each row's stored realisations, followed by the new ones.
        """
        self._writer.extend_results(outcomes)

    def hold_outcome(self, outcome: Outcome) -> None:
        """Store a result without finishing its row, until it is known whether its length or the observation's is wrong.

        Args:
            outcome: A successful result of a pending row.
        """
        self._writer.hold_result(outcome)

    def read_held_outcomes(self) -> list[Outcome]:
        """Return the results that `hold_outcome` has stored."""
        return self._writer.read_held_results()

    def clear_held_outcomes(self) -> None:
        """Forget the held results, once they have been committed."""
        self._writer.update_manifest(held=[])

    def retry_failures(self) -> None:
        """Make this run's failed rows pending again. They keep their points and seeds, and cost no budget."""
        if (rows := np.flatnonzero((self.status == Status.FAILED) & self.is_proposed)).size:
            self._writer.update_manifest(finished=None)
            self._writer.reset_rows(rows)

    def reopen_uncalibrated_run(self) -> None:
        """Schedule another final fit if that of a finished run has no calibrated error. It needs no simulation."""
        latest = RunReader(self.store).find_posterior_round()
        if self.manifest.finished and latest and latest.fit and not latest.fit.checks.is_calibrated:
            self._writer.update_manifest(finished=None)

    def set_table_columns(self, names: Sequence[str]) -> None:
        """Record the feature names of the first imported table.

        Args:
            names: One name per feature.
        """
        self._writer.update_manifest(table_columns=list(names))

    def commit_imported_outcomes(
        self, proposed: Sequence[Outcome], replacements: Sequence[Outcome], extensions: Sequence[Outcome]
    ) -> None:
        """Store external results for existing rows, and reopen the run if it had finished.

        Args:
            proposed: Results that the user computed for rows that this run proposed.
            replacements: Results for imported rows that had none.
            extensions: Results for finished rows: their stored realisations, followed by additional ones.
        """
        if self.manifest.finished and (proposed or replacements or extensions):
            self._writer.update_manifest(finished=None)
        self._writer.commit_results(proposed, Origin.BY_HAND)
        self._writer.commit_results(replacements)
        self._writer.extend_results(extensions)

    def add_import(
        self, theta: np.ndarray, seeds: np.ndarray, outcomes: Sequence[Outcome], metadata: Mapping[str, Any]
    ) -> None:
        """Append external simulations atomically, and replan the remaining rounds.

        Args:
            theta: Their points, shape (simulation, parameter).
            seeds: Their seeds, shape (simulation,).
            outcomes: Their results, in the same order.
            metadata: The import's `source` and `priors`, for the manifest.
        """
        schedule, row_count = self.manifest.schedule, self.manifest.rows + len(outcomes)
        if schedule and schedule["ending"] == "tolerance":
            schedule = schedule | {"steps": [(row_count, 0)]}
        elif schedule:
            schedule = self._build_schedule(row_count, schedule["workers"])
        self._writer.add_import(theta, seeds, outcomes, metadata, schedule=schedule, finished=None)

    def _build_schedule(self, row_count: int, worker_count: int) -> Schedule:
        return build_schedule(self.inputs.config, self.get_remaining_budget(self.inputs), row_count, worker_count)
