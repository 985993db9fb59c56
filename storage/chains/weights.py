"""Sample weights: from named columns, from nested sampling contours, and for tempered chains."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from lensloop.storage.chains.chain import ChainError, ChainPart

_QUALIFIER = "(posterior|post|importance|sample|sampling|norm|normali[sz]ed)?"
_WEIGHT = re.compile(rf"(old)?{_QUALIFIER}(weights?|wts?|wgts?)|mult|multiplicity|multiplicities")
_LOG_WEIGHT = re.compile(rf"(old)?{_QUALIFIER}(log|ln){_QUALIFIER}(w|weights?|wts?|wgts?)")
_WEIGHT_FRAGMENT = re.compile(r"weight|wgh?t|^wt|wts?$|multiplicit|(log|ln)\d*w$")
_POSSIBLE_WEIGHTS = {"w", "prob", "probability", "freq", "frequency", "count", "counts", "importance", "repeats"}
"""Names of a weight if no value is negative. The dark energy parameter w has negative values."""
_INDEX_NAME = re.compile(r"(chain|walker|step|iter|iteration|draw|sample|row|run|temp)?(id|index|idx|number)?|unnamed0")


def normalise_name(name: str) -> str:
    """Return a column name in lower case, without punctuation.

    Args:
        name: The name in the header.
    """
    return re.sub(r"[\W_]", "", name.lower())


def is_weight_name(name: str) -> bool:
    """Return whether a column holds weights or their natural logarithms.

    Args:
        name: The name in the header.
    """
    key = normalise_name(name)
    return not re.search("^-|--", name) and bool(_WEIGHT.fullmatch(key) or _LOG_WEIGHT.fullmatch(key))


def is_index_name(name: str) -> bool:
    """Return whether a column numbers rows, steps or chains.

    Args:
        name: The name in the header.
    """
    return bool(name and _INDEX_NAME.fullmatch(normalise_name(name)))


def compute_column_weights(
    source: str, names: Sequence[str], tables: Sequence[np.ndarray], *, multiply: bool = False
) -> list[np.ndarray]:
    """Return each table's weights, (row,), on a common scale. They are 1 without a weight column.

    Args:
        source: Identifies the chain in messages.
        names: The column names.
        tables: Each file's rows, (row, column).
        multiply: Whether several weight columns are factors of the weight. Otherwise they must be proportional.

    Raises:
        ChainError: An unrecognised column may be a weight, or two weight columns disagree.
    """
    indices = [index for index, name in enumerate(names) if is_weight_name(name)]
    for index, name in enumerate(names):
        if index not in indices and "--" not in name:
            column = np.concatenate([rows[:, index] for rows in tables])
            if evidence := _find_weight_evidence(name, column, has_weights=bool(indices)):
                raise ChainError(
                    f"{source}: column {name!r} may hold sample weights, since {evidence}. If it does, rename it to "
                    "`weight`, or to `log_weight` for natural logarithms; otherwise rename or delete it"
                    + ("" if indices else ", or add a `weight` column of ones")
                )
    factors = []
    for index in indices:
        columns = [rows[:, index] for rows in tables]
        is_logarithm = _LOG_WEIGHT.fullmatch(normalise_name(names[index]))
        factors.append(exponentiate_log_weights(columns) if is_logarithm else columns)
    if not factors:
        return [np.ones(len(rows)) for rows in tables]
    if multiply or any(normalise_name(names[index]).startswith("old") for index in indices):
        return [np.prod(columns, axis=0) for columns in zip(*factors, strict=True)]
    first, *others = (np.concatenate(columns) for columns in factors)
    for index, other in zip(indices[1:], others, strict=True):
        if not np.allclose(first * other.max(), other * first.max(), 1e-2, 1e-4 * first.max() * other.max()):
            raise ChainError(
                f"{source}: the weight columns {names[indices[0]]!r} and {names[index]!r} are not proportional; "
                "keep one column that holds the total weight"
            )
    return factors[0]


@np.errstate(over="ignore")  # A sum that overflows is not 1.
def _find_weight_evidence(name: str, column: np.ndarray, has_weights: bool) -> str:
    """Return why `column` may be a weight, or "". If another column `has_weights`, only `name` is evidence."""
    key, column = normalise_name(name), column[np.isfinite(column)]
    if len(column) < 2 or column.min() == column.max() or is_index_name(name):
        return ""
    if _WEIGHT_FRAGMENT.search(key):
        return "its name suggests so"
    if has_weights:
        return ""
    if column.min() < 0:
        return "its exponentials sum to 1" if abs(special.logsumexp(column)) < 1e-4 else ""
    if key in _POSSIBLE_WEIGHTS:
        return "its name suggests so and no value is negative"
    if abs(column.sum() - 1) < 1e-4:
        return "its values sum to 1"
    if column.min() == 1 and np.array_equal(column, column.round()) and (np.diff(column) < 0).mean() > 0.02:
        return "its values are positive integers, as multiplicities are"
    if 1e10 * np.quantile(column, 0.02) < np.median(column):
        return "its values span more than 10 orders of magnitude"
    return ""


def exponentiate_log_weights(log_weights: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return weights on a common scale, with a maximum of 1.

    Args:
        log_weights: Each part's natural log weights, (row,).
    """
    maximum = max(np.max(part, where=np.isfinite(part), initial=-np.inf) for part in log_weights)
    with np.errstate(invalid="ignore"):
        return [np.exp(part - maximum) for part in log_weights]


def reweight_parts(parts: Sequence[ChainPart], log_factors: Sequence[np.ndarray]) -> tuple[ChainPart, ...]:
    """Return the parts with their weights multiplied by importance factors.

    Args:
        parts: All parts of a chain.
        log_factors: Each part's natural log factors, (row,), up to a common constant.
    """
    factors = exponentiate_log_weights(log_factors)
    return tuple(replace(part, weights=part.weights * factor) for part, factor in zip(parts, factors, strict=True))


def is_complete_nested_run(log_likelihood: np.ndarray, birth_log_likelihood: np.ndarray) -> bool:
    """Return whether the points include the initial live points, and every point whose death defined a contour.

    Args:
        log_likelihood: (row,).
        birth_log_likelihood: (row,), the contour inside which each point was drawn.
    """
    is_initial = ~(birth_log_likelihood > -1e29)
    has_parent = np.isin(birth_log_likelihood[~is_initial], log_likelihood)
    return bool(is_initial.any() and has_parent.size and has_parent.mean() > 0.95)


def compute_nested_weights(log_likelihood: np.ndarray, birth_log_likelihood: np.ndarray) -> np.ndarray:
    """Return the posterior weights, (row,), of a nested sampling run. They sum to 1.

    Each dead point shrinks the prior volume by n / (n + 1), for n live points, and its weight is its likelihood times
    its trapezoidal share of the volume (Skilling 2006; Higson et al. 2019, arXiv:1704.03459).

    Args:
        log_likelihood: (row,), in any order, of the dead and the final live points.
        birth_log_likelihood: (row,), the contour inside which each point was drawn. NaN means the whole prior.
    """
    births = np.where(np.isnan(birth_log_likelihood), -np.inf, birth_log_likelihood)
    # Samplers give excluded points the same large negative log likelihood as the prior's contour.
    rows = np.flatnonzero(log_likelihood > births)
    rows = rows[np.argsort(log_likelihood[rows], kind="stable")]
    live_counts = np.searchsorted(np.sort(births[rows]), log_likelihood[rows]) - np.arange(len(rows))
    log_volumes = np.r_[0, -np.cumsum(np.log1p(1 / live_counts)), -np.inf]
    log_weights = log_likelihood[rows] + log_volumes[:-2] + np.log1p(-np.exp(log_volumes[2:] - log_volumes[:-2]))
    weights = np.zeros(len(log_likelihood))
    if len(rows):
        weights[rows] = special.softmax(log_weights)
    return weights
