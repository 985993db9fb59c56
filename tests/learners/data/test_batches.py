from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.learners.data.batches import compute_batch_sizes


@settings(derandomize=True, max_examples=100)
@given(st.integers(1, 10**6), st.integers(1, 30), st.integers(0, 10**4))
def test_batch_sizes_sum_to_budget(budget, parameter_count, existing_count):
    sizes = compute_batch_sizes(budget, parameter_count, existing_count)
    assert sum(sizes) == budget and min(sizes) > 0 and len(sizes) < 30
