"""Match the simulations of a suite to the rows of a store, so that an import adds only what the store lacks."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.candidate_pool import POINT_TOLERANCE
from lensloop.orchestrator.campaign.matched_seeds import CACHE_REMEDY, describe_repeated_result
from lensloop.orchestrator.config.seeds import generate_matched_seed
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.suites.precision import estimate_rounding_error, match_vectors
from lensloop.orchestrator.suites.reader import NO_SEED, Suite, is_discrete
from lensloop.simulators.result_digest import compute_result_digest
from lensloop.storage.layout import Origin, Status
from lensloop.storage.outcome import Outcome

_MAX_POINT_TOLERANCE = 1e-2
"""The bound on `POINT_TOLERANCE` for coarsely printed points, whose data vectors must match too."""
_SEED_TOLERANCE = 1e-5
"""Relative. A spreadsheet, or %g, prints a seed with six digits."""


@dataclass
class ImportPlan:
    """The changes that an import makes to a store. Simulations that appear nowhere in it are already stored."""

    proposed: list[Outcome] = field(default_factory=list)
    """Results for proposed rows that are pending or failed."""
    replacements: list[Outcome] = field(default_factory=list)
    """Results for imported rows that failed."""
    extensions: dict[int, Outcome] = field(default_factory=dict)
    """All realisations of each finished row that gains some."""
    additions: dict[int, Outcome] = field(default_factory=dict)
    """New simulations, by their index in the suite."""


def plan_import(campaign: Campaign, suite: Suite) -> ImportPlan:
    """Return the changes that add `suite` to the store of `campaign`; raise if a simulation contradicts the store."""
    planner, proposed_rows = _ImportPlanner(campaign, suite), _match_proposed_rows(campaign, suite).tolist()
    indices_by_point, is_slow = defaultdict(list), np.isfinite(_get_prior_widths(campaign))
    for index, (row, outcome) in enumerate(zip(proposed_rows, suite.outcomes, strict=True)):
        status = planner.status[row] if row >= 0 else None
        if status == Status.PENDING or (status == Status.FAILED and outcome.summary is not None):
            planner.plan.proposed.append(dataclasses.replace(outcome, row=row))
        elif status is None or outcome.summary is not None:
            indices_by_point[suite.theta[index, is_slow].tobytes()].append(index)
    groups = list(indices_by_point.values())
    neighbours = _find_finished_rows(campaign, suite.theta, [indices[0] for indices in groups])
    planner.results = campaign.store.read_row_results(np.array([row for rows in neighbours for row in rows], int))
    for indices, rows in zip(groups, neighbours, strict=True):
        planner.match_point(indices, rows, proposed_rows)
    planner.plan.additions = dict(sorted(planner.plan.additions.items()))
    _digest_matched_results(campaign, suite, planner.plan.proposed)
    return planner.plan


def _digest_matched_results(campaign: Campaign, suite: Suite, outcomes: list[Outcome]) -> None:
    """Set the digest of each of `outcomes` whose row has the matched seed. Raise if one repeats another point's."""
    config, columns = campaign.inputs.config, {**campaign.columns, "digest": campaign.columns["digest"].copy()}
    matched_seed = generate_matched_seed(config.seed)
    for outcome in outcomes:
        if outcome.summary is not None and columns["seed"][outcome.row] == matched_seed:
            columns["digest"][outcome.row] = outcome.digest = compute_result_digest({"summary": outcome.summary})
    if description := describe_repeated_result(config, columns):
        raise InputError(f"{suite.source}: {description}. {CACHE_REMEDY}")


def _get_prior_widths(campaign: Campaign) -> np.ndarray:
    """Return the (parameter,) widths. That of a fast parameter is infinite, so it never tells two points apart."""
    space = campaign.inputs.config.space
    widths = np.ptp([space.ranges[name] for name in space.names], axis=1)
    return np.where(np.isin(space.names, space.fast), np.inf, widths)


def _match_proposed_rows(campaign: Campaign, suite: Suite) -> np.ndarray:
    """Return, for each simulation, the row proposed with its seed, or else the pending row at its point, or -1."""
    from scipy.spatial import KDTree

    columns = campaign.columns
    proposed = np.flatnonzero(columns["round"][: len(campaign.status)] >= 0)
    row_by_seed = dict(zip(columns["seed"][proposed].tolist(), proposed.tolist(), strict=True))
    rows = np.array([row_by_seed.get(seed, -1) for seed in suite.seeds.tolist()], int)
    tolerance = POINT_TOLERANCE * _get_prior_widths(campaign)
    stored_points, suite_points = columns["theta"] / tolerance, suite.theta / tolerance
    matched_seed = generate_matched_seed(campaign.inputs.config.seed)
    # Many rows have the matched seed, and only the point tells them apart. A pending row takes precedence.
    shared_rows, indices = (
        proposed[columns["seed"][proposed] == matched_seed],
        np.flatnonzero(suite.seeds == matched_seed),
    )
    for options, max_distance in ((shared_rows, np.inf), (np.intersect1d(shared_rows, campaign.pending_rows), 1e-6)):
        if options.size and indices.size:
            distances, nearest = KDTree(stored_points[options]).query(suite_points[indices], p=np.inf)
            rows[indices[distances <= max_distance]] = options[nearest[distances <= max_distance]]
    if (matched := np.flatnonzero(rows >= 0)).size:
        mismatched = matched[np.abs(stored_points[rows[matched]] - suite_points[matched]).max(axis=1) > 1]
        # Another store with the same `seed` in its config uses the same seeds at other points.
        if mismatched.size and Path(suite.source).is_file():
            first = mismatched[0]
            raise InputError(
                f"{suite.source}: seed {suite.seeds[first]} was proposed at {columns['theta'][rows[first]].tolist()}, "
                f"not {suite.theta[first].tolist()}; copy the proposed values in full"
            )
        rows[mismatched] = -1
    _match_pending_points(campaign, suite, rows, stored_points, suite_points)
    return rows


def _match_pending_points(
    campaign: Campaign, suite: Suite, rows: np.ndarray, stored_points: np.ndarray, suite_points: np.ndarray
) -> None:
    """Fill `rows` for the simulations whose seed is missing or rounded. The points are in units of the tolerance."""
    from scipy.spatial import KDTree

    pending, unmatched = np.setdiff1d(campaign.pending_rows, rows), np.flatnonzero(rows < 0)
    if not (pending.size and unmatched.size):
        return
    seeds, pairs = campaign.columns["seed"], []
    matched_seed = generate_matched_seed(campaign.inputs.config.seed)
    neighbours = KDTree(stored_points[pending]).query_ball_point(suite_points[unmatched], 1, np.inf)
    for index, hits in zip(unmatched.tolist(), neighbours, strict=True):
        if suite.seeds[index] == NO_SEED and len(hits) > 1 and matched_seed in seeds[pending[hits]]:
            raise InputError(
                f"{suite.source} has no seeds, but {len(hits)} were proposed at {suite.theta[index].tolist()}; "
                "add the column `seed` from the proposed table"
            )
        for row in pending[hits].tolist():
            has_other_seed = abs(seeds[row] - suite.seeds[index]) > _SEED_TOLERANCE * seeds[row]
            pairs.append((has_other_seed, np.abs(stored_points[row] - suite_points[index]).max(), row, index))
    taken_rows = set()
    for _, _, row, index in sorted(pairs):
        if rows[index] < 0 and row not in taken_rows:
            rows[index] = row
            taken_rows.add(row)


def _estimate_point_errors(theta: np.ndarray) -> np.ndarray:
    """Return the (parameter,) rounding errors of the points `theta` (point, parameter)."""
    return np.array([estimate_rounding_error(column).max(initial=0) for column in theta.T])


def _estimate_point_tolerance(campaign: Campaign, theta: np.ndarray) -> np.ndarray:
    """Return the largest (parameter,) rounding errors among the points `theta` and the earlier imports."""
    stored = campaign.columns["theta"]
    sources = [stored[entry["start"] :][: entry["size"]] for entry in campaign.manifest.imports]
    return np.max([_estimate_point_errors(points) for points in (theta, *sources)], axis=0)


def _find_finished_rows(campaign: Campaign, theta: np.ndarray, indices: list[int]) -> list[list[int]]:
    """Return, for each of the points `theta[indices]`, the finished rows at that point, up to rounding."""
    from scipy.spatial import KDTree

    rows = np.flatnonzero((campaign.status != Status.PENDING) & ~campaign.manifest.is_cheap)
    if not rows.size or not indices:
        return [[] for _ in indices]
    widths = _get_prior_widths(campaign)
    scale = np.clip(_estimate_point_tolerance(campaign, theta), POINT_TOLERANCE * widths, _MAX_POINT_TOLERANCE * widths)
    tree = KDTree(campaign.columns["theta"][rows] / scale)
    return [
        rows[hits].tolist() for hits in tree.query_ball_point(theta[indices] / scale, 1, np.inf, return_sorted=True)
    ]


class _ImportPlanner:
    """Builds the `ImportPlan` of `suite` for the store of `campaign`, one point at a time."""

    def __init__(self, campaign: Campaign, suite: Suite) -> None:
        self.campaign, self.suite, self.plan = campaign, suite, ImportPlan()
        self.columns, self.status = campaign.columns, campaign.status
        self.results: dict[int, Outcome] = {}
        """The stored results of the rows at the suite's points."""
        # Without matching data, two points are equal only if rounding explains their difference.
        widths = _get_prior_widths(campaign)
        self.tolerance = np.minimum(_estimate_point_tolerance(campaign, suite.theta), POINT_TOLERANCE * widths)
        self.tolerance[np.isinf(widths)] = np.inf

    def match_point(self, indices: list[int], rows: list[int], proposed_rows: list[int]) -> None:
        """Plan the simulations `indices`, which share a point, against the finished `rows` near it.

        `proposed_rows` gives, for every simulation of the suite, the row proposed with its seed, or -1.
        """
        if not rows:
            self.plan.additions |= {index: self.suite.outcomes[index] for index in indices}
            return
        distances = np.abs(self.columns["theta"][rows] - self.suite.theta[indices[0]])
        equal_rows = np.array(rows)[(distances <= self.tolerance).all(axis=1)].tolist()
        row_by_seed = {int(self.columns["seed"][row]): row for row in equal_rows}
        same_rows = {
            index: proposed_rows[index] if proposed_rows[index] >= 0 else row_by_seed.get(int(self.suite.seeds[index]))
            for index in indices
        }
        owners = self._find_owners(indices, [row for row in rows if row in self.results], same_rows)
        for index in indices:
            if index in owners:
                self._plan_result(index, owners[index], same_rows[index])
            elif same_rows[index] is None and not self._filter_by_seed(index, rows):
                self.plan.additions[index] = self.suite.outcomes[index]

    def _filter_by_seed(self, index: int, rows: list[int]) -> list[int]:
        """Return those of `rows` whose seed may be that of simulation `index`: equal, rounded or unknown."""
        seed, seeds = self.suite.seeds[index], self.columns["seed"][rows]
        is_rounded = ((seed % 10 == 0) | (seeds % 10 == 0)) & (np.abs(seeds - seed) <= _SEED_TOLERANCE / 2 * abs(seed))
        return np.array(rows, int)[(seed == NO_SEED) | (seeds == NO_SEED) | (seeds == seed) | is_rounded].tolist()

    def _find_owners(
        self, indices: list[int], rows: list[int], same_rows: dict[int, int | None]
    ) -> dict[int, np.ndarray]:
        """Return, for each successful simulation, the one of `rows` that holds each of its realisations, or -1."""
        owners, pooled = {}, {}
        for index in indices:
            if (vectors := self.suite.outcomes[index].summary) is None:
                continue
            row = same_rows[index]
            if row in self.results and np.array_equal(np.asarray(self.results[row].summary), vectors):
                owners[index] = np.full(len(vectors), row)
            elif is_discrete(vectors, self.campaign.inputs) and self.suite.seeds[index] != NO_SEED:
                # Equal counts under different seeds are a coincidence, not a copy.
                owners[index] = self._match_rows(vectors, self._filter_by_seed(index, rows))
            else:
                pooled[index] = vectors
        if pooled:
            ends = np.cumsum([len(vectors) for vectors in pooled.values()])
            matches = self._match_rows(np.concatenate(list(pooled.values())), rows)
            owners.update(zip(pooled, np.split(matches, ends[:-1]), strict=True))
        return owners

    def _match_rows(self, vectors: np.ndarray, rows: list[int]) -> np.ndarray:
        if not rows:
            return np.full(len(vectors), -1)
        stored = [np.asarray(self.results[row].summary) for row in rows]
        errors = np.concatenate([estimate_rounding_error(values) for values in stored])
        matches = match_vectors(vectors, np.concatenate(stored), errors)
        return np.where(matches < 0, -1, np.repeat(rows, [len(values) for values in stored])[matches])

    def _has_only_new_draws(self, outcome: Outcome, row: int) -> bool:
        """Return whether `outcome` has fast parameters, at none of the values that `row` holds."""
        stored = self.results[row].fast
        if outcome.fast is None or stored is None:
            return False
        return bool((match_vectors(outcome.fast, stored, estimate_rounding_error(stored)) < 0).all())

    def _plan_result(self, index: int, owners: np.ndarray, same_row: int | None) -> None:
        """Plan the realisations of simulation `index` that have no owner. `same_row` has its point and seed."""
        outcome, is_new = self.suite.outcomes[index], owners < 0
        assert outcome.summary is not None
        if not is_new.any():
            return
        owner_rows = np.unique(owners[~is_new]).tolist()
        row = owner_rows[0] if len(owner_rows) == 1 else same_row
        if row is None or (row not in self.results and owner_rows):
            self.plan.additions[index] = outcome.select_realisations(is_new) if owner_rows else outcome
        elif row not in self.results:
            self.plan.replacements.append(dataclasses.replace(outcome, row=row))
        elif (
            self.columns["origin"][row] == Origin.RUN
            or outcome.maps
            or (not owner_rows and self.suite.seeds[index] != NO_SEED and not self._has_only_new_draws(outcome, row))
        ):
            raise InputError(
                f"{self.suite.source}: the simulation with seed {self.suite.seeds[index]} at "
                f"{self.suite.theta[index].tolist()} has another result in {self.campaign.store.location} already, "
                "and results never change; remove that row. To add realisations to an imported simulation, import "
                "one table that holds its old ones too"
            )
        else:
            earlier = self.plan.extensions.get(row, self.results[row])
            self.plan.extensions[row] = earlier.append_realisations(outcome.select_realisations(is_new))
