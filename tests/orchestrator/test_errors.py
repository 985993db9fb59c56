"""Helpers for error messages."""

import pytest

from lensloop.orchestrator.errors import format_suggestion


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("OMEGAM", "did you mean omega_m?"),
        ("h0", "did you mean H0?"),
        ("xyz", "expected one of omega_m, H0"),
    ],
)
def test_suggestion_is_closest_name_or_all_names(name, expected):
    assert format_suggestion(name, iter(["omega_m", "H0"])) == expected
