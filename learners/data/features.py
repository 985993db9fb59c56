"""Fit a subset of the data vector's features, as `learner.features` selects it."""

import fnmatch
import operator
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lensloop.learners.errors import LearnerError
from lensloop.learners.records import Record, Simulations, Task

EXCLUSION_PREFIX = "!"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_INDEX = r"-?\d{1,18}"
"""The length is bounded, since `int` refuses thousands of digits."""
_INDEX_RANGE = re.compile(rf"({_INDEX})?:({_INDEX})?(?::((?=-?[1-9]){_INDEX})?)?")
_CONDITION = re.compile(rf"(.+?) *([<>]=?) *({_NUMBER})")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def select_features(selectors: Sequence[str | int], feature_count: int, names: Sequence[str] | None) -> np.ndarray:
    """Return the ascending indices of the features that match a selector and no exclusion.

    Args:
        selectors: Each is an index, an index range as in Python, a name pattern such as `power/0-*`, or a condition
            such as `ell>1000` on names that end in `ell=VALUE`. One that starts with `!` excludes its matches. If all
            are exclusions, they apply to the whole vector.
        feature_count: The length of the data vector.
        names: The name of each feature, if they have names.
    """
    is_included, is_excluded = np.zeros((2, feature_count), bool)
    for selector in map(str, selectors):
        mask = is_excluded if selector.startswith(EXCLUSION_PREFIX) else is_included
        mask[_match_selector(selector.removeprefix(EXCLUSION_PREFIX).strip(), feature_count, names or ())] = True
    indices = np.flatnonzero((is_included if is_included.any() else True) & ~is_excluded)
    if not indices.size:
        raise LearnerError(f"{list(selectors)} leaves none of the {feature_count} features; expected at least one")
    return indices


def _match_selector(selector: str, feature_count: int, names: Sequence[str]) -> list[int]:
    if re.fullmatch(_INDEX, selector):
        indices = [int(selector)] if -feature_count <= int(selector) < feature_count else []
    elif match := _INDEX_RANGE.fullmatch(selector.replace(" ", "")):
        start, stop, step = (int(part) if part else None for part in match.groups())
        # Python would clip the range, which hides a selector that was written for a longer vector.
        is_inside = max(abs(start or 0), abs(stop or 0)) <= feature_count
        indices = list(range(feature_count)[slice(start, stop, step)]) if is_inside else []
    elif not names:
        raise LearnerError(
            f"{selector!r} is not an index or an index range such as '0:3', and the features have no names; "
            "set observation.feature_names"
        )
    elif not (indices := _match_names(selector, names)):
        examples = ", ".join(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
        raise LearnerError(f"{selector!r} matches no feature; expected a pattern of names such as {examples}")
    if not indices:
        raise LearnerError(f"{selector!r} is empty or out of range; expected indices within 0:{feature_count}")
    return indices


def _match_names(selector: str, names: Sequence[str]) -> list[int]:
    if selector in names:
        return [index for index, name in enumerate(names) if name == selector]
    condition = _CONDITION.fullmatch(selector.casefold())

    def is_match(name: str) -> bool:
        if not condition:
            return name == selector.casefold() or fnmatch.fnmatchcase(name, selector.casefold())
        quantity, _, value = name.rpartition("=")
        return (
            any(fnmatch.fnmatchcase(part, condition[1]) for part in (quantity, quantity.rpartition("/")[2]))
            and re.fullmatch(_NUMBER, value) is not None
            and _COMPARISONS[condition[2]](float(value), float(condition[3]))
        )

    return [index for index, name in enumerate(names) if is_match(name.casefold())]


def restrict_features(task: Task, simulations: Simulations, indices: np.ndarray) -> tuple[Task, Simulations]:
    """Return a round's inputs with only some features.

    Args:
        task: Its observation and covariance are cut.
        simulations: Their data vectors are cut.
        indices: The features to keep.
    """
    covariance = None if task.covariance is None else task.covariance[np.ix_(indices, indices)]
    return (
        replace(task, observed=task.observed[indices], covariance=covariance),
        replace(simulations, summary=np.take(simulations.summary, indices, axis=-1)),
    )


def expand_features(record: Record, indices: np.ndarray, feature_count: int) -> Record:
    """Return a round in terms of the whole data vector, so that its readers need not know the selection.

    Args:
        record: A round that was fitted to the result of `restrict_features`.
        indices: The features that it was given. The others get NaN in every array over the dimension `feature`.
        feature_count: The length of the whole data vector.
    """
    arrays = dict(record.arrays)
    for name, (dimensions, values) in record.arrays.items():
        if dimensions[-1:] == ("feature",):
            arrays[name] = dimensions, np.full((*values.shape[:-1], feature_count), np.nan)
            arrays[name][1][..., indices] = values
        elif name == "compressor_features":
            # The map network's outputs follow the features.
            arrays[name] = dimensions, np.r_[indices, feature_count + np.arange(values.max() + 1)][values]
    return Record(arrays, record.attrs)
