"""Digest a slow stage's result, so that the results of points which share a seed can be compared."""

import hashlib
from collections.abc import Mapping

import numpy as np

_SAMPLE_SIZE = 4096


def compute_result_digest(arrays: Mapping[str, np.ndarray]) -> int:
    """Return a non-zero 63-bit digest of the named `arrays`.

    It is negative if a sample of their values has only integers, which can be equal at two points by chance.
    """
    digest, has_fractions = hashlib.sha256(), False
    for name in sorted(arrays):
        values = np.ascontiguousarray(arrays[name]).ravel()
        digest.update(values.view(np.uint8))
        sample = values[:: max(1, values.size // _SAMPLE_SIZE) | 1]
        has_fractions |= values.dtype.kind in "fc" and not np.array_equal(sample, sample.round(), equal_nan=True)
    magnitude = int.from_bytes(digest.digest()[:8]) >> 1 | 1
    return magnitude if has_fractions else -magnitude
