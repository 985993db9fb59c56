"""The automatic time limit."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.execution.limits import MAX_EXTENSION_SECONDS, TimeoutPolicy
from lensloop.storage.outcome import Outcome

AUTOMATIC = {"timeout": None, "seconds": 0.0}


def record_duration(policy, seconds, *, is_success=True, is_cheap=False):
    policy.record_outcome(Outcome(0, np.ones((1, 1)) if is_success else None, 1, 0.0, seconds), is_cheap=is_cheap)


def test_overdue_success_is_not_terminated_and_raises_limit():
    policy = TimeoutPolicy(AUTOMATIC, [0.2] * 8)
    assert policy.overdue_seconds == 300 and policy.timeout_seconds == 4800
    record_duration(policy, 320)
    assert policy.overdue_seconds == 6400
    assert TimeoutPolicy(AUTOMATIC, [0.2] * 8 + [320]).timeout_seconds == policy.timeout_seconds


def test_only_overdue_failures_shorten_extension():
    policy = TimeoutPolicy(AUTOMATIC, [0.2] * 8)
    record_duration(policy, 10, is_success=False)
    record_duration(policy, 100, is_cheap=True)
    assert policy.timeout_seconds == 4800
    record_duration(policy, 4800, is_success=False)
    assert policy.timeout_seconds == 2550


def test_limit_is_infinite_without_evidence_and_fixed_if_configured():
    assert TimeoutPolicy(AUTOMATIC, []).timeout_seconds == math.inf
    policy = TimeoutPolicy({"timeout": 60.0, "seconds": 0.0}, [0.2] * 8)
    record_duration(policy, 59)
    assert (policy.timeout_seconds, policy.overdue_seconds) == (60, math.inf)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(st.floats(0, 1e6), st.booleans()), max_size=20))
def test_limit_exceeds_every_success_and_extension_is_bounded(history):
    policy = TimeoutPolicy(AUTOMATIC, [1.0])
    for seconds, is_success in history:
        record_duration(policy, seconds, is_success=is_success)
    assert policy.overdue_seconds >= 20 * max([seconds for seconds, is_success in history if is_success], default=1)
    assert 0 < policy.timeout_seconds - policy.overdue_seconds <= MAX_EXTENSION_SECONDS + 1e-6
