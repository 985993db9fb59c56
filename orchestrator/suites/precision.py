"""Compare numbers that were printed or stored at different precisions."""

import numpy as np

_SAMPLE_SIZE = 256
_DIGIT_COUNTS = np.arange(1, 10)
_FLOAT32_TOLERANCE = 2e-7
_MAX_RELATIVE_ERROR = 1e-2
"""Of a column's range. Values that are printed more coarsely identify no row."""
_HALF_UNIT = 0.56
"""Half a unit of the last digit, plus the error of an earlier rounding to more digits."""


def estimate_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return a bound on the rounding error of each of the finite `values`, which share one number format.

    The format is the fewest significant digits, or decimals, that represent a sample of them exactly.
    """
    magnitudes = np.abs(values)
    errors = _FLOAT32_TOLERANCE * magnitudes
    sample = magnitudes.ravel()[:: max(1, values.size // _SAMPLE_SIZE) | 1]
    if not (sample := sample[(sample > 1e-200) & (sample < 1e200)]).size:
        return errors
    units = 10.0 ** (np.floor(np.log10(sample))[:, None] + 1 - _DIGIT_COUNTS)
    mantissas = sample[:, None] / units
    is_exact = np.abs(mantissas - np.rint(mantissas)) <= 1e-14 * mantissas
    if not is_exact[:, -1].all():
        # More digits than float32 has, or a fixed format whose small values have few.
        scaled = sample[:, None] * 10.0**_DIGIT_COUNTS
        fits = ((np.abs(scaled - np.rint(scaled)) <= 1e-14 * scaled) & (scaled >= 0.5)).all(axis=0)
        return errors + (_HALF_UNIT * 10.0 ** -_DIGIT_COUNTS[fits.argmax()] if fits.any() else 0)
    digit_indices = is_exact.argmax(axis=1)
    decimal_unit = min(units[np.arange(len(sample)), digit_indices].min(), 1.0)
    if decimal_unit == 1 and digit_indices.max() < 3:
        return errors  # Small integers are counts, whose trailing zeros are exact.
    exponents = np.floor(np.log10(np.maximum(magnitudes, 1e-200)))
    return errors + _HALF_UNIT * np.maximum(10.0 ** (exponents - digit_indices.max()), decimal_unit)


def match_vectors(vectors: np.ndarray, stored: np.ndarray, stored_errors: np.ndarray) -> np.ndarray:
    """Pair each of `vectors` (row, feature) with a distinct row of `stored` that equals it up to rounding.

    `stored_errors` has the shape of `stored`, and bounds its rounding errors. Returns (row,) indices into `stored`,
    with -1 for no match.
    """
    errors = estimate_rounding_error(vectors)
    # Sorting by the most distinctive feature limits each comparison to a few rows.
    radii = np.maximum(errors.max(axis=0), stored_errors.max(axis=0))
    feature = np.argmax(
        np.ptp(stored, axis=0) / np.maximum(radii, 1e-3 * np.ptp(stored, axis=0) / len(stored) + 1e-300)
    )
    order = np.argsort(stored[:, feature], kind="stable")
    keys = stored[order, feature]
    starts = np.searchsorted(keys, vectors[:, feature] - radii[feature], "left")
    stops = np.searchsorted(keys, vectors[:, feature] + radii[feature], "right")
    matches, is_unused = np.full(len(vectors), -1), np.ones(len(stored), bool)
    for index in np.flatnonzero(stops > starts):
        candidates = order[starts[index] : stops[index]]
        candidates = candidates[is_unused[candidates]]
        tolerance = np.maximum(errors[index], stored_errors[candidates])
        if (equal := candidates[(np.abs(stored[candidates] - vectors[index]) <= tolerance).all(axis=1)]).size:
            matches[index], is_unused[equal[0]] = equal[0], False
    return matches


def find_rounded_copies(theta: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows of one table that repeat another of its rows with fewer digits.

    Args:
        theta: The points, (row, parameter).
        vectors: The data vectors, (row, feature).

    Returns:
        The indices of the copies, and of the more precise row that each repeats; both (copy,).
    """
    from scipy.spatial import KDTree

    keys = np.column_stack([theta[:, :4], vectors[:, :4]])
    finite_rows = np.flatnonzero(np.isfinite(keys).all(axis=1))
    if len(finite_rows) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    keys, first_indices, inverse = np.unique(keys[finite_rows], True, True, axis=0)
    scaled = keys / np.maximum(np.ptp(keys, axis=0), 1e-2 * np.abs(keys).max(axis=0) + 1e-300)
    neighbours = KDTree(scaled).query(scaled, [2], p=np.inf, distance_upper_bound=_MAX_RELATIVE_ERROR)[1][:, 0]
    candidates = np.flatnonzero(neighbours < len(keys))
    # A rounded value is a multiple of a power of ten above its error, which excludes most neighbours without a loop.
    differences = np.abs(keys[candidates] - keys[neighbours[candidates]])
    units = 10.0 ** np.ceil(np.log10(np.maximum(differences / _HALF_UNIT, 1e-13 * np.abs(keys[candidates]) + 1e-300)))
    mantissas = keys[candidates] / units
    is_rounded = (differences == 0) | (np.abs(mantissas - np.rint(mantissas)) <= 1e-14 * np.abs(mantissas))
    is_candidate = np.zeros(len(keys), bool)
    is_candidate[candidates[is_rounded.all(axis=1)]] = True
    pairs = []
    for index in np.flatnonzero(is_candidate[inverse]):
        rows = finite_rows[[index, first_indices[neighbours[inverse[index]]]]]
        copy, original = np.column_stack([theta[rows], vectors[rows]])
        if np.isfinite(copy).all() and (np.abs(copy - original) <= estimate_rounding_error(copy)).all():
            pairs.append(rows)
    copies, originals = np.array(pairs, int).reshape(-1, 2).T
    return copies, originals
