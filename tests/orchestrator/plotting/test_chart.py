"""Axes, downsampling and paths of charts."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.formatting.labels import make_text_label
from lensloop.orchestrator.plotting.chart import downsample_rows, join_paths, make_integer_axis, make_log_axis


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(-20, 20), st.floats(0.01, 30))
def test_axes_have_at_most_six_ticks_within_limits(start, decades):
    label = make_text_label("")
    log_limits, integer_limits = (10**start, 10 ** (start + decades)), (0, 1.5**decades)
    for axis in (make_log_axis(label, log_limits), make_integer_axis(label, integer_limits)):
        assert len(axis.ticks or ()) <= 6
        assert all(axis.limits[0] <= tick <= axis.limits[1] for tick in axis.ticks or ())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 5000), st.integers(1, 300))
def test_downsampling_keeps_at_least_half_of_max_count(count, max_count):
    assert min(count, max_count / 2) <= len(downsample_rows(np.arange(count), max_count)) <= max_count


def test_joined_paths_are_separated_by_nan():
    assert np.array_equal(join_paths([np.ones((2, 2)), np.zeros((1, 2))])[0], [1, 1, np.nan, 0], equal_nan=True)
