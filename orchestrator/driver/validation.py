"""Distinguish a failed simulation from a broken simulator or a wrong observation."""

import dataclasses
import math

import numpy as np

from lensloop.learners.records import Record
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.matched_seeds import require_distinct_results
from lensloop.orchestrator.errors import InputError, RunError
from lensloop.orchestrator.state.reader import RunReader
from lensloop.simulators.user.ledger import DependencyLedger
from lensloop.storage.layout import Status
from lensloop.storage.outcome import Outcome

MAX_INITIAL_FAILURES = 8
"""This many consecutive failures stop a run whose simulator has never succeeded."""
MIN_FAILURE_STREAK = 32
"""After a success, it takes at least this many consecutive failures."""
_STREAK_P_VALUE = 1e-7
"""A streak must also be less probable than this, at the failure rate of the other rows."""
_NOISE_CHECK_ROW_COUNT = 8


def duplicate_first_point(design: Record) -> Record:
    """Return a design that starts with two copies of its first proposal with a seed of its own, and drops the last.

    Only two seeds at one point can show that a simulator ignores its seed. In a matched design such proposals are
    replicates already.

    Args:
        design: The initial round, each of whose arrays has the first dimension `proposal`.
    """
    indices = np.arange(len(design.arrays["proposals"][1]))
    unmatched = indices[design.arrays["proposal_matched"][1] == 0] if "proposal_matched" in design.arrays else indices
    if len(unmatched) < 2:
        return design
    order = np.r_[unmatched[[0, 0]], np.delete(indices, unmatched[[0, -1]])]
    arrays = {name: (dimensions, values[order]) for name, (dimensions, values) in design.arrays.items()}
    return Record(arrays, design.attrs)


class ResultValidator:
    """Commits outcomes, and raises once they show that continuing would waste the budget.

    Streaks are counted in row order, because fast failures arrive before slow successes.

    Args:
        campaign: The run. Held results that match its observation's length are committed at once.
    """

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        assert campaign.inputs.observed is not None
        self._feature_count = len(campaign.inputs.observed)
        self._held_outcomes = campaign.read_held_outcomes()
        self._first_row = int(min(campaign.pending_rows, default=campaign.manifest.rows))
        self._is_noise_verified = False
        self._has_length_mismatch = False
        self._ledger = DependencyLedger(campaign.inputs.sources)
        self.received_count = 0
        """Number of outcomes passed to `commit_outcomes`."""
        self.commit_outcomes([])
        self._check_matched_results()

    @property
    def has_held_outcomes(self) -> bool:
        """Whether any result is held because its length differs from the observation's."""
        return bool(self._held_outcomes)

    def commit_outcomes(self, outcomes: list[Outcome]) -> None:
        """Store outcomes durably. A result of the wrong length is held until one has the right length, then fails.

        Args:
            outcomes: New results from the executor.
        """
        campaign = self._campaign
        self.received_count += len(outcomes)
        # A result computed from a changed file is discarded, and its row stays pending.
        outcomes = [outcome for outcome in outcomes if self._ledger.accept(outcome.dependencies)]
        campaign.record_dependencies(self._ledger.dependencies)
        if campaign.manifest.features or any(map(self._has_expected_length, outcomes + self._held_outcomes)):
            held = [outcome for outcome in self._held_outcomes if campaign.status[outcome.row] == Status.PENDING]
            campaign.commit_outcomes([self._fail_on_wrong_length(outcome) for outcome in held + outcomes])
            if self._held_outcomes:
                campaign.clear_held_outcomes()
            self._held_outcomes = []
            return
        campaign.commit_outcomes([outcome for outcome in outcomes if outcome.summary is None])
        for outcome in outcomes:
            if outcome.summary is not None:
                campaign.hold_outcome(outcome)
                self._held_outcomes.append(outcome)
                self._has_length_mismatch = True

    def commit_redraws(self, outcomes: list[Outcome]) -> None:
        """Store further fast draws. Raise `RunError` if they were computed from a changed file.

        Args:
            outcomes: Each row's stored realisations, followed by the new ones.
        """
        outcomes = [outcome for outcome in outcomes if self._ledger.accept(outcome.dependencies)]
        self._campaign.record_dependencies(self._ledger.dependencies)
        self._campaign.extend_outcomes(outcomes)
        self.check_outcomes([])

    def check_outcomes(self, outcomes: list[Outcome]) -> None:
        """Raise `RunError` if a simulator's files have changed, or it keeps failing or ignores its seed or point.

        Args:
            outcomes: The results just passed to `commit_outcomes`.
        """
        if self._ledger.changed_names:
            raise RunError(self._ledger.describe_changes(self._campaign.store.location))
        if not all(map(self._has_expected_length, outcomes)):
            for is_cheap in (False, True):
                self._check_failure_streaks(is_cheap)
        if outcomes and not self._is_noise_verified:
            self._check_seed_dependence()
        if any(outcome.digest for outcome in outcomes):
            self._check_matched_results()

    def get_start_limit(self, worker_count: int) -> float:
        """Return how many simulations may have started: until one succeeds, one per worker beyond those received.

        Args:
            worker_count: Number of concurrent simulations.
        """
        if self._campaign.manifest.features:
            return math.inf
        # A single result of the wrong length may be an outlier, so a second worker's result is awaited too.
        return min(2, worker_count) if self._has_length_mismatch else self.received_count + worker_count

    def make_length_error(self) -> InputError:
        """Return the error for a held result whose length differs from the observation's."""
        campaign, outcome = self._campaign, self._held_outcomes[-1]
        inputs = campaign.inputs
        name = getattr(inputs.config.observation, "vector", None) or "the observation"
        simulator = "cheap simulator" if campaign.manifest.is_cheap[outcome.row] else "simulator"
        return InputError(
            f"{inputs.path}: observation.vector: {name} has {self._feature_count} values, but the {simulator} returned "
            f"{np.asarray(outcome.summary).shape[1]}. Correct the one that is wrong, "
            f"then run `lensloop resume {campaign.store.location} --config {inputs.path}`"
        )

    def _has_expected_length(self, outcome: Outcome) -> bool:
        return outcome.summary is not None and outcome.summary.shape[1] == self._feature_count

    def _fail_on_wrong_length(self, outcome: Outcome) -> Outcome:
        if outcome.summary is None or self._has_expected_length(outcome):
            return outcome
        message = f"returned {outcome.summary.shape[1]} values, where the observation has {self._feature_count}"
        return dataclasses.replace(outcome, summary=None, message=message)

    def _check_failure_streaks(self, is_cheap: bool) -> None:
        campaign = self._campaign
        rows = np.flatnonzero(campaign.manifest.is_cheap == is_cheap)
        status, first_index = campaign.status[rows], np.searchsorted(rows, self._first_row)
        edges = np.flatnonzero(np.diff(status[first_index:] == Status.FAILED, prepend=False, append=False))
        if not edges.size:
            return
        starts, lengths = edges[::2], np.diff(edges)[::2]
        if success_count := int(np.sum(status == Status.DONE)):
            streak_index = int(lengths.argmax())
            other_failure_count = int(np.sum(status == Status.FAILED) - lengths[streak_index])
            failure_rate = (other_failure_count + 1) / (other_failure_count + success_count + 2)
            threshold = max(MIN_FAILURE_STREAK, math.log(_STREAK_P_VALUE) / math.log(failure_rate))
        else:
            streak_index, threshold = 0, MAX_INITIAL_FAILURES if starts[0] == 0 else math.inf
        if lengths[streak_index] >= threshold:
            row = rows[first_index + starts[streak_index]]
            redact = RunReader(campaign.store).redact_text
            raise RunError(
                f"the {'cheap ' * is_cheap}simulator failed {lengths[streak_index]} times in a row: "
                + f"{redact(campaign.columns['message'][row])}\n"
                + f"{redact(campaign.columns['output'][row]).rstrip()}\n".lstrip("\n")
                + f"Fix it, then run `lensloop resume {campaign.store.location} --retry-failed`"
            )

    def _check_matched_results(self) -> None:
        require_distinct_results(self._campaign.inputs.config, self._campaign.columns, self._campaign.store.location)

    def _check_seed_dependence(self) -> None:
        """Raise if the design's duplicated point, or all the first successful rows, gave identical vectors."""
        campaign = self._campaign
        columns, status, simulator = campaign.columns, campaign.status, campaign.inputs.config.simulator
        proposed = np.flatnonzero(campaign.is_proposed & ~campaign.manifest.is_cheap)
        proposed = proposed[np.sort(np.unique(columns["seed"][proposed], return_index=True)[1])]
        rows = proposed[status[proposed] == Status.DONE][:_NOISE_CHECK_ROW_COUNT]
        if len(rows) < 2 or not simulator:
            return
        summary = campaign.store.summaries(rows[0], rows[-1] + 1)[0][rows - rows[0], 0]
        is_duplicate = (
            not campaign.manifest.rounds[0]["uses"]
            and rows[1] == proposed[1]
            and np.array_equal(*columns["theta"][proposed[:2]])
        )
        # Two vectors of integer counts can agree by chance.
        duplicates_agree = is_duplicate and np.array_equal(*summary[:2]) and (summary[0] % 1).any()
        is_sample_complete = len(rows) == _NOISE_CHECK_ROW_COUNT
        if not simulator.discrete and (duplicates_agree or (is_sample_complete and (summary == summary[0]).all())):
            seeds = columns["seed"][rows[:2]]
            raise RunError(
                f"the simulator returned the same vector for different seeds, {seeds[0]} and {seeds[1]}, so it has no "
                "noise to learn from. Draw its random numbers from `seed`, and start a new store. "
                "If its values can agree by chance, set simulator.discrete = true"
            )
        self._is_noise_verified = is_sample_complete and bool(status[proposed[:2]].all())
