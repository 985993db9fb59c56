import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.data.features import select_features
from lensloop.learners.errors import LearnerError
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.learner import FitRequest
from tests.support import cases
from tests.support.inputs import toy_problems

NAMES = [f"power/{pair}/ell={ell}" for pair in ("0-0", "0-1") for ell in ("100", "1e+03", "3000")] + ["peaks[0]"]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["0:2", 5, "-1"], [0, 1, 5, 6]),
        (["Power/0-1/*"], [3, 4, 5]),
        (["ell<=1000"], [0, 1, 3, 4]),
        (["!ell > 1000"], [0, 1, 3, 4, 6]),
        (["!power/0-1/ell>100", "power/*"], [0, 1, 2, 3]),
        (["peaks[0]"], [6]),
    ],
)
def test_selectors_match_expected_features(selectors, expected):
    assert select_features(selectors, len(NAMES), NAMES).tolist() == expected


@settings(derandomize=True, max_examples=40)
@given(st.integers(-7, 7), st.integers(-7, 7), st.sampled_from([1, 2, -1]))
def test_range_and_its_exclusion_partition_features(start, stop, step):
    expected, selector = sorted(range(7)[start:stop:step]), f"{start}:{stop}:{step}"
    if 0 < len(expected) < 7:
        assert select_features([selector], 7, None).tolist() == expected
        assert sorted([*select_features([f"!{selector}"], 7, None), *expected]) == list(range(7))


@pytest.mark.parametrize(
    ("selectors", "names", "cause"),
    [
        (["0:8"], None, "within 0:7"),
        (["3:3"], None, "empty"),
        (["power/*"], None, "observation.feature_names"),
        (["powr/*"], NAMES, "matches no feature"),
        (["!:"], None, "leaves none"),
    ],
)
def test_invalid_selector_error_names_cause(selectors, names, cause):
    with pytest.raises(LearnerError, match=cause):
        select_features(selectors, 7, names)


def test_fit_ignores_excluded_features():
    simulations, observed = toy_problems.simulate_around_truth(100), toy_problems.OBSERVED.copy()
    observed[:4] += 30
    request = FitRequest(toy_problems.make_task(observed), simulations, simulations.theta[:0], 0, None)
    record = dataclasses.replace(request, feature_indices=np.arange(4, 24)).compute_result()
    assert toy_problems.is_exact(record, widths=(0.8, 1.5)) and not toy_problems.is_exact(request.compute_result())
    assert np.isnan(record.arrays["prediction"][1][0]).tolist() == [True] * 4 + [False] * 20
    likelihood = Likelihood(toy_problems.BOX, record, observed)
    np.testing.assert_allclose(likelihood.compress(toy_problems.OBSERVED), likelihood.compress(), atol=1e-9)


def test_config_selects_by_own_feature_names(tmp_path):
    path = cases.write_case(tmp_path, keys='[learner]\nfeatures = ["!sum", 0, 2, "second"]')
    cases.replace_text(path, "[observation]", '[observation]\nfeature_names = "names.txt"')
    (tmp_path / "names.txt").write_text("# Features\nfirst\nsecond \n\nsum\n")
    first = load_config(path)
    (tmp_path / "names.txt").write_text("sum\nsecond\nfirst\n")
    second = load_config(path)
    assert (first.feature_indices.tolist(), second.feature_indices.tolist()) == ([0, 1], [1, 2])
    assert first.question != second.question
    (tmp_path / "names.txt").write_text("sum\nsecond\nfirst\nfourth\n")
    with pytest.raises(InputError, match="has 4 names; expected 3"):
        load_config(path)
