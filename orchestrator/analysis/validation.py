"""`lensloop validate`: the posteriors of mocks under a stored likelihood, with their coverage, bias and shift."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensloop.learners.analysis.likelihood import NO_HELD_OUT_MESSAGE, Likelihood
from lensloop.learners.analysis.mocks import (
    MockPosteriors,
    compute_calibration,
    compute_mock_posteriors,
    compute_shifts,
    iter_held_out_likelihoods,
)
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.campaign import read_stored_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.likelihood import Analysis
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.analyses import BASELINE, find_analysis, list_parameters_of_interest
from lensloop.orchestrator.state.reader import open_reader
from lensloop.orchestrator.suites.mocks import Mocks, MockSource, read_mocks
from lensloop.storage.attachments import add_attachment
from lensloop.storage.errors import StoreError, WriteError
from lensloop.storage.layout import VALIDATIONS

logger = logging.getLogger("lensloop")

MIN_HELD_OUT_COUNT = 8


@dataclass(frozen=True)
class _Evaluation:
    """The posteriors of one set of mocks."""

    title: str
    posteriors: MockPosteriors
    truth: np.ndarray
    """(mock, reported parameter); NaN where it is unknown or outside the prior."""
    groups: np.ndarray
    """(mock,): equal for mocks that share noise."""
    is_outside: np.ndarray
    """(mock,): whether the vector lies outside the trained region."""

    def list_posteriors(self, names: tuple[str, ...]) -> list[dict[str, dict[str, float]]]:
        """Return each mock's `mean` and `std` for the reported parameters `names`."""
        return [
            {name: {"mean": mean, "std": std} for name, mean, std in zip(names, *moments, strict=True)}
            for moments in zip(self.posteriors.mean.tolist(), self.posteriors.std.tolist(), strict=True)
        ]


def validate(
    store: Location, mocks: MockSource | None = None, *, paired: MockSource | None = None, analysis: str = BASELINE
) -> dict[str, Any]:
    """Compute the posteriors of mocks without a refit, and return the object that `lensloop validate --json` prints.

    The result is also stored for the report, unless the store is in use or read-only.

    Args:
        store: The store's path or URL.
        mocks: A table with one vector in each row, a suite as `import` reads it, or an array (mock, feature). By
            default, the store's held-out simulations.
        paired: The same mocks in the same order, with a systematic effect added.
        analysis: The named analysis whose features and prior are used.
    """
    reader = open_reader(store)
    selected = Analysis(reader, find_analysis(reader, analysis))
    likelihood, warnings = selected.read_likelihood_unchecked(), list[str]()
    names = likelihood.space.reported
    if mocks is not None:
        inputs, columns = read_stored_config(reader.store), reader.manifest.table_columns
        sets = [read_mocks(source, inputs, columns) for source in (mocks, paired) if source is not None]
        _require_pairs(sets[0], sets[-1])
        blinded = inputs.observed if reader.is_blind else None
        if blinded is not None and any(np.isclose(each.vectors, blinded, 1e-5, 0).all(1).any() for each in sets):
            reader.require_unblinded()
        evaluations = [_evaluate_mocks(likelihood, each, inputs.config.space, warnings) for each in sets]
    elif paired is not None:
        raise InputError("paired is given without mocks; give the same mocks without the systematic effect as mocks")
    elif selected.record.changes_prior:
        raise InputError(f"the analysis {analysis!r} changes the prior, which held-out simulations ignore; give mocks")
    else:
        evaluations = [_evaluate_held_out(likelihood)]
    first, last = evaluations[0], evaluations[-1]
    interest = [name for name in list_parameters_of_interest(reader) if name in names] or list(names)
    summary = {
        "analysis": analysis,
        "mocks": first.title,
        "count": len(first.truth),
        "parameters": list(names),
        "parameters_of_interest": interest,
        "outside": np.flatnonzero(first.is_outside | last.is_outside).tolist(),
        "warnings": warnings,
    } | compute_calibration(first.posteriors, first.truth, first.groups, names)
    if paired is not None:
        shifts = compute_shifts(first.posteriors, last.posteriors, first.groups, names, interest)
        summary |= {"paired": last.title} | shifts
    for warning in warnings:
        logger.warning("%s", warning)
    _store_validation(selected, summary, first.posteriors)
    keys = ("posteriors", "paired_posteriors")
    return summary | {
        key: [] if reader.is_blind else each.list_posteriors(names)
        for key, each in zip(keys, evaluations, strict=False)
    }


def _require_pairs(mocks: Mocks, paired: Mocks) -> None:
    if len(paired.vectors) != len(mocks.vectors):
        raise InputError(
            f"{paired.title} has {len(paired.vectors)} vectors; expected {len(mocks.vectors)}, "
            f"one for each of {mocks.title}, in the same order"
        )
    if mocks.theta is None or paired.theta is None or np.allclose(mocks.theta, paired.theta, 1e-4, 0):
        return
    # A parameter may itself be the systematic effect, so only a permutation of the same points is refused.
    if np.allclose(np.sort(mocks.theta, axis=0), np.sort(paired.theta, axis=0), 1e-4, 0):
        raise InputError(f"{paired.title} has the points of {mocks.title} in another order; sort both alike")


def _evaluate_mocks(
    likelihood: Likelihood, mocks: Mocks, run_space: ParameterSpace, warnings: list[str]
) -> _Evaluation:
    """Sample the posteriors of `mocks`, whose `theta` has the columns of `run_space`, and append to `warnings`."""
    space, count = likelihood.space, len(mocks.vectors)
    truth, is_outside = np.full((count, len(space.reported)), np.nan), np.zeros(count, bool)
    if mocks.theta is not None:
        columns = dict(zip(run_space.names, mocks.theta.T, strict=True))
        parameters = np.column_stack([columns[name] for name in space.inferred])
        with np.errstate(invalid="ignore"):
            is_allowed = space.is_in_support(parameters)
        truth[is_allowed] = space.append_derived(parameters[is_allowed])
        if not is_allowed.all():
            warnings.append(
                f"{mocks.title}: the true parameters of {np.sum(~is_allowed)} of {count} mocks lie outside the prior, "
                "so coverage and bias leave them out"
            )
    if not likelihood.has_held_out:
        warnings.append(f"the trained region is unknown: {NO_HELD_OUT_MESSAGE}")
    elif (is_outside := likelihood.is_outside(mocks.vectors)).any():
        warnings.append(
            f"{mocks.title}: {is_outside.sum()} of {count} vectors lie outside the region for which the likelihood was "
            "trained, so their posteriors are extrapolated; use mocks near the observation"
        )
    posteriors = compute_mock_posteriors(likelihood.iter_bound_data(mocks.vectors), Coordinates(space), truth)
    return _Evaluation(mocks.title, posteriors, truth, mocks.groups, is_outside)


def _evaluate_held_out(likelihood: Likelihood) -> _Evaluation:
    held_out, coordinates = likelihood.held_out, Coordinates(likelihood.space)
    held_out = held_out.select_simulations(coordinates.is_in_support(held_out.points))
    if (count := len(held_out.points)) < MIN_HELD_OUT_COUNT:
        raise InputError(
            f"the store has {count} independent simulations inside the prior; expected at least {MIN_HELD_OUT_COUNT}. "
            "Add simulations with their own seeds, or give mocks"
        )
    truth = likelihood.space.append_derived(coordinates.to_parameters(held_out.points))
    posteriors = compute_mock_posteriors(iter_held_out_likelihoods(held_out, coordinates), coordinates, truth)
    return _Evaluation("held-out simulations", posteriors, truth, np.arange(count), np.zeros(count, bool))


def _store_validation(analysis: Analysis, summary: dict[str, Any], posteriors: MockPosteriors) -> None:
    title = summary["mocks"] + (f" and {summary['paired']}" if "paired" in summary else "")
    title += "" if analysis.record.name == BASELINE else f", in the analysis {analysis.record.name}"
    arrays = {name: (("mock", "reported"), getattr(posteriors, name)) for name in ("mean", "std", "ranks")}
    attrs = {"analysis_record": analysis.record.path, "summary": summary}
    try:
        add_attachment(analysis.reader.store, VALIDATIONS, title, arrays, attrs)
    except (StoreError, WriteError) as error:
        logger.warning("the report will not show this validation, since it cannot be stored: %s", error)
