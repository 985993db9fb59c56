"""The simulations by which a fit is judged, stored with the ensemble that has not seen them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lensloop.learners.likelihood.ensemble import Ensemble
from lensloop.learners.posterior.fit import Fit
from lensloop.learners.records import LabelledArray, Record

MAX_HELD_OUT_COUNT = 1024


def serialize_held_out(fit: Fit) -> dict[str, LabelledArray]:
    """Return the arrays from which `HeldOutSet` is restored.

    Args:
        fit: Gives the independent simulations near its posterior, and their cross-fitted summaries.
    """
    training, validation = fit.training, fit.model.validation
    indices = np.sort(fit.nearest_indices[:: -(-len(fit.nearest_indices) // MAX_HELD_OUT_COUNT)])
    # Each index may be one footprint or one noise seed, so the realisations take turns.
    rows = training.first_row[indices] + np.arange(len(indices)) % training.row_counts[indices]
    return {
        "held_out_rows": (("checked",), training.indices[indices]),
        "held_out_fold": (("checked",), training.fold[indices].astype(np.uint8)),
        "held_out_points": (("checked", "axis"), training.row_points[rows]),
        "held_out_summaries": (("checked", "summary"), fit.model.cross_fit.summaries[rows]),
        "held_out_mean": (("member", "term", "summary"), np.array([member.mean for member in validation.members])),
        "held_out_mean_error": (("term", "probe", "summary"), validation.mean_error),
        "held_out_feature_range": (("extreme", "kept"), np.array([training.data.min(0), training.data.max(0)])),
    }


@dataclass(frozen=True)
class HeldOutSet:
    """One realisation of each of the independent simulations near a round's posterior."""

    rows: np.ndarray
    """(simulation,): each one's index in the store."""
    fold: np.ndarray
    """(simulation,): the member of `ensemble` that has not seen it."""
    points: np.ndarray
    """(simulation, parameter), in learning coordinates."""
    summaries: np.ndarray
    """(simulation, summary), from a compressor that has not seen it."""
    ensemble: Ensemble
    feature_range: np.ndarray
    """(2, kept feature): the minimum and maximum of each standardised feature, over all training rows."""

    @classmethod
    def from_record(cls, record: Record, ensemble: Ensemble) -> Self:
        """Restore the set.

        Args:
            record: A round with a fit.
            ensemble: That round's ensemble for the observation.
        """
        rows, fold, points, summaries, means, mean_error, feature_range = (
            record.arrays[f"held_out_{name}"][1]
            for name in ("rows", "fold", "points", "summaries", "mean", "mean_error", "feature_range")
        )
        members = [replace(member, mean=mean) for member, mean in zip(ensemble.members, means, strict=True)]
        validation = replace(ensemble, mean_error=mean_error, members=members)
        return cls(rows, fold, points, summaries, validation, feature_range)

    def select_simulations(self, mask: np.ndarray) -> Self:
        """Return the set of some simulations.

        Args:
            mask: (simulation,) of bool.
        """
        return replace(self, **{name: getattr(self, name)[mask] for name in ("rows", "fold", "points", "summaries")})
