import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.learners.data.groups import NoiseGroups, assign_folds


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 300), st.integers(0, 300), st.integers(2, 32), st.integers(0, 1))
def test_folds_are_balanced_and_stable_when_simulations_are_added(count, added_count, fold_count, seed):
    folds = assign_folds(count, fold_count, seed)
    assert np.ptp(np.bincount(folds, minlength=fold_count)) <= 1
    np.testing.assert_array_equal(assign_folds(count + added_count, fold_count, seed)[:count], folds)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 10**6))
def test_folds_keep_small_groups_together_and_spread_large_ones(seed_size, point_size, seed):
    # Forty rows share one seed, then 48 share seeds in small groups, and then 48 share points.
    seeds = np.r_[np.zeros(40, int), 1 + np.arange(48) // seed_size, np.full(48, -1)]
    points = np.r_[np.arange(88), 100 + np.arange(48) // point_size]
    order = np.random.default_rng(seed).permutation(len(seeds))
    folds = NoiseGroups.from_rows(points[order, None], seeds[order]).assign_folds(4)[np.argsort(order)]
    assert len(set(folds[:40])) == 4
    assert not np.ptp(folds[40:88].reshape(-1, seed_size), axis=1).any()
    assert not np.ptp(folds[88:].reshape(-1, point_size), axis=1).any()
