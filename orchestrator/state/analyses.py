"""A store's named analyses and validations, with blinding applied. Each belongs to one round."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lensloop.learners.checks.verdict import MAX_OUTSIDE_MASS
from lensloop.orchestrator.errors import InputError, format_suggestion
from lensloop.orchestrator.state.reader import RunReader
from lensloop.orchestrator.state.records import format_round_path
from lensloop.orchestrator.state.verdict import compute_verdict
from lensloop.storage.attachments import list_attachments
from lensloop.storage.layout import ANALYSES, VALIDATIONS

BASELINE = "baseline"
"""The name of the run's own posterior among its analyses."""


@dataclass(frozen=True)
class AnalysisRecord:
    """The attributes of one analysis. They are not blinded."""

    name: str
    path: str
    """Of its record; that of the round for the baseline."""
    attrs: dict[str, Any]

    @property
    def fit_path(self) -> str:
        """The record of its likelihood. Analyses that have the same one share their summaries."""
        return self.attrs["fit"]

    @property
    def request(self) -> dict[str, Any]:
        """Its `features`, `without` and `parameters`, as they were given."""
        return self.attrs["request"]

    @property
    def changes_prior(self) -> bool:
        return bool(self.request["parameters"])


@dataclass(frozen=True)
class ValidationRecord:
    """One stored result of `validate`."""

    title: str
    summary: dict[str, Any]
    """What `validate --json` printed, without `posteriors`."""
    ranks: np.ndarray
    """(mock, parameter): the posterior mass below the truth; NaN where that is unknown."""
    means: np.ndarray | None
    """(mock, parameter); None for a blind store."""


def read_analyses(reader: RunReader) -> tuple[dict[str, AnalysisRecord], dict[str, AnalysisRecord]]:
    """Return the analyses of the latest round of `reader`, the baseline first; then those of earlier rounds."""
    index = reader.require_posterior_round().index
    path = format_round_path(index)
    request: dict[str, Any] = {"features": [], "without": [], "parameters": {}}
    current = {BASELINE: AnalysisRecord(BASELINE, path, {"fit": path, "round": index, "request": request})}
    outdated: dict[str, AnalysisRecord] = {}
    for name, path in list_attachments(reader.store, ANALYSES).items():
        record = AnalysisRecord(name, path, reader.store.attrs(path))
        # Under a known prior, a shift or a Bayes factor reveals where the posterior is.
        if not (reader.is_blind and record.changes_prior):
            (current if record.attrs["round"] == index else outdated)[name] = record
    return current, outdated


def find_analysis(reader: RunReader, name: str) -> AnalysisRecord:
    """Return the analysis `name` of the latest round of `reader`, or raise `InputError`."""
    (current, outdated), location = read_analyses(reader), reader.store.location
    if name in outdated:
        raise InputError(f"the analysis {name!r} is of an earlier round; update it with `lensloop analyse {location}`")
    if name not in current:
        raise InputError(f"{location} has no analysis {name!r}; {format_suggestion(name, current)}")
    return current[name]


def list_parameters_of_interest(reader: RunReader) -> list[str]:
    """Return the parameters whose error decides the convergence of the latest round of `reader`."""
    record = reader.require_posterior_round()
    names = record.fit and record.fit.checks.json.get("parameters_of_interest")
    return list(names or reader.config.space.reported)


def summarise_analyses(reader: RunReader) -> dict[str, Any]:
    """Return the object that `lensloop analyse --json` prints for the store of `reader`."""
    current, outdated = read_analyses(reader)
    baseline = reader.store.attrs(current[BASELINE].path)["posterior"]
    return {
        "blind": reader.is_blind,
        "parameters_of_interest": list_parameters_of_interest(reader),
        "analyses": {name: _summarise_analysis(reader, record, baseline) for name, record in current.items()},
        "outdated": list(outdated),
    }


def _summarise_analysis(reader: RunReader, record: AnalysisRecord, baseline: dict[str, Any]) -> dict[str, Any]:
    arrays, fit = reader.store.record(record.fit_path, ["prediction"])
    posterior, log_bayes_factor = record.attrs.get("posterior", fit["posterior"]), record.attrs.get("log_bayes_factor")
    reasons = compute_verdict(reader, reader.store.state(), reader.store.column("status"), fit["check"]).reasons
    if record.attrs.get("outside_mass", 0) > MAX_OUTSIDE_MASS:
        reasons.append(
            f"{record.attrs['outside_mass']:.0%} of this posterior lies outside the region for which the likelihood "
            f"was trained; expected at most {MAX_OUTSIDE_MASS:.0%}. Run with this prior, so that it is simulated."
        )
    if not record.attrs.get("sampler_converged", True):
        reasons.append("The sampler has not converged under this prior. Fix or narrow further parameters.")
    log_evidence = None if reader.is_blind else fit.get("log_evidence")
    names = [name for name in posterior if baseline[name]["std"] > 0]
    return {
        "request": record.request,
        "feature_count": record.attrs.get("feature_count", int(np.isfinite(arrays["prediction"][1][0]).sum())),
        "summaries": record.fit_path,
        "posterior": {} if reader.is_blind else posterior,
        "shift": {name: (posterior[name]["mean"] - baseline[name]["mean"]) / baseline[name]["std"] for name in names},
        "width_ratio": {name: posterior[name]["std"] / baseline[name]["std"] for name in names},
        "log_evidence": None if log_evidence is None else log_evidence + (log_bayes_factor or 0),
        "log_bayes_factor": log_bayes_factor,
        "log_bayes_factor_error": record.attrs.get("log_bayes_factor_error"),
        "fit_p_value": fit["check"]["fit"]["p_value"],
        "publishable": not reasons,
        "reasons": reasons,
    }


def read_validations(reader: RunReader) -> list[ValidationRecord]:
    """Return the stored validations of the current analyses of `reader`."""
    paths, records = {record.path for record in read_analyses(reader)[0].values()}, []
    for title, path in list_attachments(reader.store, VALIDATIONS).items():
        arrays, attrs = reader.store.record(path)
        if attrs["analysis_record"] in paths:
            means = None if reader.is_blind else arrays["mean"][1]
            records.append(ValidationRecord(title, attrs["summary"], arrays["ranks"][1], means))
    return records
