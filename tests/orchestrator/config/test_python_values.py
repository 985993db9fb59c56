"""Functions, arrays and distributions as values of a dict config."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from cobaya.tools import get_external_function
from scipy import stats

import lensloop
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.orchestrator.config.distributions import convert_distribution
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.interpret.joint import _build_tabulated_priors
from lensloop.simulators.user.sandbox.in_memory import serialize_function

TABLES = {
    "parameters": {"a": {"uniform": [0, 1]}},
    "observation": {"vector": [1.0, 2.0]},
    "budget": {"simulations": 24},
}
SCRIPT = """
import functools
import numpy as np
from lensloop.simulators.user.sandbox.in_memory import serialize_function
from model import Model
SCALE, rng, model = np.arange(3.0), np.random.default_rng(), Model()
@functools.cache
def get_offset(name): return 1 if name in {"a", "b", "c"} else 2
print(serialize_function(lambda p, seed: [model(x) + get_offset("a") + rng.normal() for x in SCALE])[0])
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_numpy_values_and_paths_equal_plain_ones(tmp_path):
    np.savetxt("observed.txt", [1, 2])
    plain = load_config(TABLES | {"seed": 3, "observation": {"vector": str(tmp_path / "observed.txt")}})
    values = {"seed": np.int64(3), "parameters": {"a": {"uniform": np.array([0, 1])}}, "blind": np.False_}
    assert load_config(TABLES | values | {"observation": {"vector": tmp_path / "observed.txt"}}).config == plain.config
    from_array = load_config(TABLES | values | {"observation": {"vector": np.float32([1, 2])}})
    assert from_array.question == plain.question
    assert from_array.config.observation.vector.startswith("<array 2 ")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"observation": {"vector": np.array([1, np.nan])}}, r"vector: <array 2 \w+>: value 2 is nan"),
        ({"observation": {"vector": np.ma.array([1, 2], mask=[0, 1])}}, "value 2 is nan"),
        ({"observation": {"vector": np.array([1j, 2])}}, "array of real numbers"),
        ({"parameters": {"a": stats.poisson(2)}}, "parameters.a: poisson is discrete"),
        ({"parameters": {"a": stats.norm}}, "not frozen"),
        ({"parameters": {"a": stats.norm([0, 1])}}, "has shape"),
        ({"parameters": {"a": stats.norm(0, -1)}}, "check its arguments"),
        ({"parameters": {"a": {"uniform": [0, 1], "latex": r"\input{x}"}}}, "a.latex.*cannot draw"),
        ({"simulator": {"python": lambda params, seed, lock=threading.Lock(): 0}}, "cannot be sent.*lock"),  # noqa: B008
    ],
)
def test_invalid_value_error_names_cause(tables, message):
    with pytest.raises(InputError, match=message):
        load_config(TABLES | tables)


def test_standard_distributions_become_exact_priors():
    from numpyro import distributions

    for expected, *spellings in [
        (
            {"uniform": [0.1, 0.8]},
            stats.uniform(0.1, 0.7),
            stats.Uniform(a=0.1, b=0.8),
            distributions.Uniform(0.1, 0.8),
        ),
        ({"log_uniform": [1, 100]}, stats.loguniform(1, 100)),
        ({"normal": [2e-9, 3e-11]}, stats.norm(2e-9, 3e-11), distributions.Normal(2e-9, 3e-11)),
        ({"normal": [1, 2], "bounds": [0, 5]}, stats.truncnorm(-0.5, 2, 1, 2)),
        ({"normal": [0, 2], "bounds": [0, 12]}, stats.halfnorm(0, 2), distributions.HalfNormal(2)),
    ]:
        assert list(map(convert_distribution, spellings)) == [expected] * len(spellings)


@pytest.mark.parametrize("distribution", [stats.beta(0.5, 3), stats.lognorm(0.8), stats.t(3), stats.expon(1)])
def test_other_distributions_are_tabulated(distribution):
    space = load_config(TABLES | {"parameters": {"a": {"prior": distribution, "latex": "a"}}}).config.space
    draws = sample_prior_sobol(space, 1024, 0)[:, 0]
    assert stats.kstest(draws, distribution.cdf).statistic < 0.005
    assert stats.kstest(draws, stats.norm(*distribution.stats()).cdf).statistic > 0.05


def test_function_digest_is_stable_across_processes(tmp_path):
    def compute_target(script, power, hash_seed):
        (tmp_path / "model.py").write_text(f"class Model:\n    def __call__(self, x): return x**{power}\n")
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        return subprocess.check_output([sys.executable, "-Bc", script], env=environment)

    target = compute_target(SCRIPT, 2, 1)
    assert compute_target(f"\n\nunused = 1\n{SCRIPT}", 2, 2) == target
    assert compute_target(SCRIPT, 3, 1) != target


def test_function_digest_covers_closure_values():
    def make_simulator(scale):
        return lambda params, seed: scale * params["a"]

    targets = [serialize_function(make_simulator(np.array([1, value])))[0] for value in (2, 2, 3)]
    assert targets[0] == targets[1] != targets[2]


def test_closure_runs_with_reseeded_generator_and_stays_out_of_the_record():
    rng, noise = np.random.default_rng(), stats.norm(0, 1)
    config = TABLES | {"simulator": {"python": lambda params, seed: [params["a"] + rng.normal(), noise.rvs()]}}
    first, repeated, other = (lensloop.simulate(config, {"a": 0.5}, seed)["summary"] for seed in (1, 1, 2))
    assert (first == repeated).all() and (first != other).all()
    arrays, attrs = encode_config_record(load_config(config))
    assert attrs["config"]["simulator"]["python"].startswith("<function lambda ")
    assert not arrays["bundle"][1].size


def test_arrays_replace_covariance_and_candidates():
    candidates = np.linspace(0.01, 0.99, 30)[:, None]
    inputs = load_config(TABLES | {"learner": {"covariance": np.eye(2)}, "acquisition": {"candidates": candidates}})
    assert np.array_equal(inputs.covariance, np.eye(2))
    assert np.array_equal(np.sort(inputs.candidates, axis=0), candidates)


def test_cobaya_prior_has_tabulated_density():
    space = load_config(TABLES | {"parameters": {"a": stats.beta(2, 5)}}).config.space
    (source,) = _build_tabulated_priors(space, {"a": "x"}).values()
    assert get_external_function(source)(x=0.3) == pytest.approx(stats.beta(2, 5).logpdf(0.3), abs=1e-3)
