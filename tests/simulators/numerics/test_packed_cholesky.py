import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.simulators.numerics import packed_cholesky


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 6), st.integers(0, 2**31))
def test_packed_cholesky_matches_numpy(bins, seed):
    rng, lower = np.random.default_rng(seed), np.tril_indices(bins)
    first, second = (np.cov(rng.normal(size=(bins, 30))).reshape(bins, bins) for _ in range(2))
    left, right = packed_cholesky.compute_factor(first[lower]), packed_cholesky.compute_factor(second[lower])
    np.testing.assert_allclose(left, np.linalg.cholesky(first)[lower], atol=1e-12)
    ratio = np.linalg.cholesky(first) @ np.linalg.inv(np.linalg.cholesky(second))
    np.testing.assert_allclose(packed_cholesky.divide_factors(left, right), ratio[lower], atol=1e-12)

    indefinite = np.where(np.eye(bins), first, 20 * first)
    variances = packed_cholesky.compute_covariance(packed_cholesky.compute_factor(indefinite[lower]))[
        lower[0] == lower[1]
    ]
    np.testing.assert_allclose(variances, np.diag(first))
