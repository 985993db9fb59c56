"""`lensloop analyse` and `lensloop compare`: named analyses of a store, which need no new simulation.

The likelihood depends only on the features. So it is refitted, under the run's prior, only for a new selection of
them, and analyses that differ in their priors alone share their summaries, as a Bayes factor requires.
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lensloop.learners.analysis.likelihood import NO_HELD_OUT_MESSAGE
from lensloop.learners.analysis.prior_change import change_prior, override_priors
from lensloop.learners.data.features import EXCLUSION_PREFIX, select_features
from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.records import Record
from lensloop.orchestrator.campaign.history import build_round_request, read_stored_config
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config.distributions import convert_distribution, is_distribution
from lensloop.orchestrator.config.parsing import parse_parameter_entries
from lensloop.orchestrator.config.resolved import ResolvedConfig, prefix_errors
from lensloop.orchestrator.errors import InputError, format_suggestion
from lensloop.orchestrator.execution.learner import FitRequest
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.state.analyses import BASELINE, find_analysis, read_analyses, summarise_analyses
from lensloop.orchestrator.state.reader import RunReader, open_reader
from lensloop.orchestrator.state.records import format_round_path
from lensloop.storage.attachments import add_attachment, list_attachments, remove_attachment
from lensloop.storage.layout import ANALYSES, REFITS

MAX_NAME_LENGTH = 80

type Selectors = Sequence[str | int] | str


def analyse(
    store: Location,
    name: str | None = None,
    *,
    features: Selectors = (),
    without: Selectors = (),
    parameters: Mapping[str, Any] | None = None,
    remove: bool = False,
) -> dict[str, Any]:
    """Add, replace or remove a named analysis, and return the object that `lensloop analyse --json` prints.

    Args:
        store: The store's path or URL.
        name: The analysis. Without it, those of earlier rounds are computed again for the latest one.
        features: Use only these, as in `learner.features`. By default, the run's.
        without: Leave these out.
        parameters: By name, a fixed value, a prior as in `[parameters]`, or a SciPy or NumPyro distribution.
        remove: Remove the analysis `name`.
    """
    reader = open_reader(store)
    request: dict[str, Any] = {
        key: [selectors] if isinstance(selectors, str) else list(map(str, selectors))
        for key, selectors in (("features", features), ("without", without))
    }
    request["parameters"] = {
        key: convert_distribution(entry) if is_distribution(entry) else entry
        for key, entry in (parameters or {}).items()
    }
    if name is None and (remove or any(request.values())):
        raise InputError("the analysis has no name; give one after the store, such as large_scales")
    if name is not None and (
        name == BASELINE or not name.isprintable() or not 0 < len(name.strip()) <= MAX_NAME_LENGTH
    ):
        raise InputError(
            f"the analysis is named {name!r:.100}; expected 1 to {MAX_NAME_LENGTH} printable characters, "
            f"other than {BASELINE!r}, which is the run itself"
        )
    if name is not None and remove == any(request.values()):
        raise InputError(f"the analysis {name!r} needs either remove, or some of features, without and parameters")
    if name is None:
        for record in read_analyses(reader)[1].values():
            with prefix_errors(f"the analysis {record.name!r}"):
                _run_analysis(reader, record.name, record.request)
    elif not remove:
        _run_analysis(reader, name, request)
    elif name in (names := list_attachments(reader.store, ANALYSES)):
        remove_attachment(reader.store, ANALYSES, name)
    else:
        raise InputError(f"{store} has no analysis {name!r}; {format_suggestion(name, [BASELINE, *names])}")
    return summarise_analyses(reader)


def compare(store: Location, first: str, second: str = BASELINE) -> dict[str, Any]:
    """Return the Bayes factor of two analyses, as `lensloop compare --json` prints it.

    Args:
        store: The store's path or URL.
        first: The analysis in the numerator.
        second: The analysis in the denominator. By default, the run itself.
    """
    reader = open_reader(store)
    reader.require_unblinded()
    records = [find_analysis(reader, name) for name in (first, second)]
    if records[0].fit_path != records[1].fit_path:
        raise InputError(
            f"{first!r} and {second!r} use different features, so their evidences are densities of different "
            "summaries, and their ratio is no Bayes factor; compare analyses that differ only in parameters"
        )
    (numerator, denominator), errors = (
        [record.attrs.get(key, 0.0) for record in records] for key in ("log_bayes_factor", "log_bayes_factor_error")
    )
    summaries = summarise_analyses(reader)["analyses"]
    return {
        "first": first,
        "second": second,
        "log_bayes_factor": numerator - denominator,
        "error": math.hypot(*errors),
        "reasons": list(dict.fromkeys(summaries[first]["reasons"] + summaries[second]["reasons"])),
    }


def _run_analysis(reader: RunReader, name: str, request: Mapping[str, Any]) -> None:
    store, index = reader.store, reader.require_posterior_round().index
    if store.state() == "running":
        raise InputError(f"{store.location} is in use, and an analysis is stored in it; wait until its run has stopped")
    if "log_evidence" not in store.attrs(format_round_path(index)):
        raise InputError(f"{store.location}: {NO_HELD_OUT_MESSAGE}")
    if request["parameters"]:
        reader.require_unblinded()
    inputs = read_stored_config(store)
    observed, fitted_space = inputs.task.observed, inputs.config.space
    space = _resolve_space(fitted_space, request["parameters"])
    selectors = [*(request["features"] or inputs.config.learner.features or ())]
    selectors += [EXCLUSION_PREFIX + selector for selector in request["without"]]
    with prefix_errors("features"):
        indices = select_features(selectors, len(observed), inputs.feature_names or store.manifest.table_columns)
    fit_path, result = _ensure_fit(reader, inputs, indices), Record({}, {})
    attrs = {"round": index, "fit": fit_path, "feature_count": len(indices), "request": dict(request)}
    if request["parameters"]:
        result = change_prior(fitted_space, Record(*store.record(fit_path)), observed, space)
        attrs["parameters"] = _dump_entries(space.entries)
        attrs["request"] = {**request, "parameters": _dump_entries(parse_parameter_entries(request["parameters"]))}
    add_attachment(store, ANALYSES, name, result.arrays, attrs | result.attrs)


def _resolve_space(space: ParameterSpace, overrides: Mapping[str, Any]) -> ParameterSpace:
    for name in overrides:
        if name in space.entries and name not in space.reported:
            raise InputError(
                f"parameters.{name} is fixed or a nuisance parameter in the run, so the likelihood does not depend on "
                f"it; expected one of {', '.join(space.reported)}"
            )
        if name not in space.reported:
            raise InputError(f"parameters.{name} is unknown; {format_suggestion(name, space.reported)}")
    return override_priors(space, parse_parameter_entries(overrides))


def _dump_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: entry if isinstance(entry, int | float) else entry.model_dump(mode="json", exclude_defaults=True)
        for name, entry in entries.items()
    }


def _ensure_fit(reader: RunReader, inputs: ResolvedConfig, indices: np.ndarray) -> str:
    """Return the path of the latest round's fit to the features `indices`, after storing one if there is none."""
    store, record = reader.store, reader.require_posterior_round()
    run_indices = inputs.feature_indices
    if np.array_equal(indices, np.arange(len(inputs.task.observed)) if run_indices is None else run_indices):
        return format_round_path(record.index)
    key = f"{record.index}-{hashlib.sha256(indices.astype('<i8').tobytes()).hexdigest()}"
    if path := list_attachments(store, REFITS).get(key):
        return path
    request = build_round_request(store, inputs, Step(record.training_row_count, 0))
    assert isinstance(request, FitRequest)
    # With the run's hyperparameters, a difference between analyses comes from their features.
    task = dataclasses.replace(request.task, learner=request.task.learner.model_copy(update={"trials": 0}))
    fit = dataclasses.replace(request, task=task, feature_indices=indices).compute_result()
    return add_attachment(store, REFITS, key, fit.arrays, fit.attrs)
