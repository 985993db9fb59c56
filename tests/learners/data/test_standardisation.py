import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.learners.data.standardisation import fit_standardiser
from lensloop.learners.errors import LearnerError


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(-150, 150), min_size=4, max_size=4), st.integers(0, 1000))
def test_standardiser_removes_units_duplicates_and_constants(exponents, seed):
    unit_rows = np.random.default_rng(seed).standard_normal((60, 4))
    scaled = unit_rows * 10.0 ** np.array(exponents)
    rows = np.column_stack([scaled, np.full(60, 7.0), -3 * scaled[:, 1]])
    standardiser = fit_standardiser(rows)
    assert standardiser.kept.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(standardiser(rows), (unit_rows - unit_rows.mean(0)) / unit_rows.std(0), atol=1e-9)


def test_wide_range_feature_has_invertible_logarithmic_scale():
    exponent = np.linspace(-4, 4, 200)
    rows = np.column_stack([10**exponent, np.cos(exponent)])
    standardiser = fit_standardiser(rows)
    assert np.corrcoef(standardiser(rows)[:, 0], exponent)[0, 1] > 0.999 and standardiser.knee[1] == 0
    np.testing.assert_allclose(standardiser.invert(standardiser(rows)), rows, atol=1e-12)


def test_constant_data_vector_is_rejected():
    with pytest.raises(LearnerError, match="same data vector"):
        fit_standardiser(np.ones((20, 3)))
