"""Derived parameters, labels and tabulated priors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lensloop.learners.priors.density import compute_log_density
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.errors import InputError

KIDS = {
    "sigma_8": {"derived": "S8 / sqrt(omega_m / 0.3)"},
    "omega_m": {"derived": "(omch2 + ombh2) / h**2", "latex": r"$\Omega_m$"},
    "omch2": {"uniform": [0.05, 0.25]},
    "ombh2": 0.022,
    "h": {"uniform": [0.6, 0.8]},
    "S8": {"uniform": [0.1, 1.3]},
}
UNIT = {"a": {"uniform": [0, 1]}}


def make_space(parameters):
    return parse_config({"parameters": parameters}).space


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0.05, 0.25), st.floats(0.6, 0.8), st.floats(0.1, 1.3))
def test_derived_values_follow_their_dependencies(omch2, h, s_8):
    space, theta = make_space(KIDS), np.array([omch2, h, s_8])
    omega_m = (omch2 + 0.022) / h**2
    assert space.reported == ("omch2", "h", "S8", "sigma_8", "omega_m")
    row = space.append_derived(theta)
    assert row == pytest.approx([*theta, s_8 * (0.3 / omega_m) ** 0.5, omega_m])
    assert space.get_parameter_values(theta) == pytest.approx(dict(zip(space.reported, row, strict=True), ombh2=0.022))
    assert space.ranges["omega_m"] == pytest.approx((0.072 / 0.64, 0.272 / 0.36))
    assert space.latex == {"omega_m": r"\Omega_m"}


def test_s_8_is_implicit_with_derived_omega_m():
    parameters = {name: entry for name, entry in KIDS.items() if name != "S8"} | {"sigma_8": {"uniform": [0.5, 1]}}
    space = make_space(parameters | {"s_8": {"bounds": [0.7, 0.8]}})
    values = space.append_derived(sample_prior_sobol(space, 256, 0))
    assert space.reported[-2:] == ("omega_m", "s_8")
    assert values[:, -1] == pytest.approx(values[:, 0] * np.sqrt(values[:, -2] / 0.3))
    assert 0.7 <= values[:, -1].min() < values[:, -1].max() <= 0.8


def test_constant_and_nuisance_expressions_only_reach_the_simulator():
    nuisance = {"n": {"uniform": [0, 1], "nuisance": True}}
    space = make_space(UNIT | nuisance | {"c": {"derived": "2 * pi"}, "d": {"derived": "a + n"}})
    assert space.reported == ("a",)
    assert space.get_parameter_values(np.array([0.25, 0.5])) == {"a": 0.25, "n": 0.5, "c": 2 * np.pi, "d": 0.75}
    assert np.isnan(space.get_parameter_values(np.array([0.25, np.nan]))["d"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"derived": "__import__('os').getcwd()"}, "derived contains"),
        ({"derived": "a.__class__"}, "derived contains 'a.__class__'"),
        ({"derived": "'x' * 3"}, "derived contains"),
        ({"derived": "sqrt(a, a)"}, "derived contains"),
        ({"derived": "a^2"}, r"write a power as \*\*"),
        ({"derived": "a +"}, "not an expression"),
        ({"derived": ""}, "not an expression"),
        ({"derived": "-" * 500 + "a"}, "nested operations"),
        ({"derived": "9**9**9**9"}, "is inf; expected a finite"),
        ({"derived": "sqrt(a - 0.5)"}, "is nan at a = "),
        ({"derived": "aa"}, "did you mean a"),
        ({"derived": "b + a"}, "cycle b -> b"),
        ({"derived": "a", "uniform": [0, 1]}, "received uniform and derived"),
        ({"derived": "a", "nuisance": True}, "not to derived"),
        ({"derived": "a", "bounds": [2, 3]}, "leave the prior empty"),
        ({"derived": "a", "latex": "\beta"}, "single quotes"),
        ({"density": [[1, 1], [0, 1]]}, "increasing values"),
    ],
)
def test_invalid_entry_error_names_cause(entry, message):
    with pytest.raises(InputError, match=rf"(?s)parameters.*{message}"):
        make_space(UNIT | {"b": entry})


def test_s_8_keeps_its_standard_definition():
    parameters = {"omega_m": {"uniform": [0.1, 0.5]}, "sigma_8": {"uniform": [0.5, 1]}}
    assert make_space(parameters | {"s_8": {"derived": "sqrt(omega_m/0.3)*sigma_8"}}).reported[2:] == ("s_8",)
    with pytest.raises(InputError, match="another name"):
        make_space(parameters | {"s_8": {"derived": "sigma_8 * (omega_m / 0.3)**0.58"}})


def test_tabulated_prior_draws_match_its_density():
    space = make_space({"a": {"density": [[0, 0], [1, 5], [4, 0]]}})
    draws, triangle = sample_prior_sobol(space, 1024, 0), stats.triang(0.25, 0, 4)
    assert stats.kstest(draws[:, 0], triangle.cdf).statistic < 0.005
    assert stats.kstest(draws[:, 0], stats.uniform(0, 4).cdf).statistic > 0.1
    assert np.ptp(compute_log_density(space, ["a"], draws) - triangle.logpdf(draws[:, 0])) < 1e-9
