"""Tensions whose answers are known. Flows are in two parameters, so that they compile once."""

import json

import numpy as np
import pytest
from scipy import stats

import lensloop
from tests.support.inputs import chains
from tests.support.store_builder import StoreBuilder


def make_columns(values, names="ab"):
    return dict(zip(names, values.T, strict=True))


def compute_shift_radius(sigma):
    """Return the radius at which a standard normal in two parameters has a tension of `sigma`."""
    return np.sqrt(stats.chi2.isf(2 * stats.norm.sf(sigma), 2))


def sample_gaussian_pair(sigma, count):
    first, second = np.random.default_rng(count).standard_normal((2, count, 2)) * np.sqrt(0.5)
    units = [1e-9, 70]
    return make_columns((first + np.array([compute_shift_radius(sigma), 0])) * units), make_columns(second * units)


def test_gaussian_shift_interval_scales_with_chain_length():
    long, short = (lensloop.tension(*sample_gaussian_pair(2, count)) for count in (100_000, 400))
    assert long.sigma == pytest.approx(2, abs=0.05)
    assert long.q_dm.sigma == pytest.approx(2, abs=0.02)
    assert long.shift.fit.passed
    assert short.shift.errors["chains"] > 5 * long.shift.errors["chains"]
    assert short.sigma_low < short.sigma < short.sigma_high


def test_curved_shift_between_copies_is_recovered():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 100_000))
    # A shear keeps volumes, so the tension is that of the point before it.
    difference = np.column_stack([x, y + 0.8 * x**2 - compute_shift_radius(3)])
    common = 5 * rng.standard_normal(difference.shape)
    result = lensloop.tension(
        make_columns(np.c_[common + difference, common], "abcd"), params=["a", "b"], copies=["c", "d"]
    )
    assert result.sigma == pytest.approx(3, abs=0.15)
    assert result.q_dm.sigma < 1.5


def test_extrapolated_shift_has_lower_bound_and_finite_value():
    result = lensloop.tension(*sample_gaussian_pair(30, 5000))
    assert result.shift.extrapolated
    assert result.sigma == pytest.approx(30, rel=0.1)
    assert result.sigma_high is None
    assert 3 < result.sigma_low < 4
    assert "extrapolated" in result.lines()[0]
    json.dumps(result.to_json(), allow_nan=False)


def test_cli_compares_store_with_external_chain(cli, tmp_path):
    with StoreBuilder(tmp_path / "run.zarr") as builder:
        builder.run_batches([200]).add_round(0)
    arguments = [builder.path, chains.write_nautilus(tmp_path), "--params", "omegam", "SIGMA_8"]
    code, out, _ = cli("tension", *arguments, "--json", "--plot", tmp_path / "shift.png")
    result = json.loads(out)
    assert code == 0
    assert result["params"] == ["omegam", "SIGMA_8"]
    assert result["sigma_low"] <= result["sigma"] <= result["sigma_high"] < 0.5
    assert "nested" in result["chains"]["second"]["burn_in"]
    assert (tmp_path / "shift.png").read_bytes().startswith(b"\x89PNG")


def test_invalid_input_error_names_cause():
    first, second = sample_gaussian_pair(1, 1000)
    dependent_pair = [chain | {"c": chain["a"] * 1e9 + chain["b"]} for chain in (first, second)]
    for arguments, cause in [
        ((first, {"x": second["a"]}), "no varying parameter in common"),
        (({"alignments--a": first["a"]}, {"A": second["a"]}), "no varying parameter in common"),
        ((first, {name: column[:50] for name, column in second.items()}), "too few effective samples"),
        ((first, second | {"weight": np.arange(1, 1001.0) ** -3}), "too few effective samples"),
        ((*dependent_pair, ["a", "b", "c"]), "c follows from a, b"),
        ((first,), "give two posteriors"),
    ]:
        with pytest.raises(lensloop.BAD_INPUT, match=cause):
            lensloop.tension(*arguments)


def test_overlapping_chains_give_independence_warning(tmp_path):
    root = chains.write_getdist(tmp_path)
    assert "not independent" in lensloop.tension(root, tmp_path / "run_2.txt", ["omegam", "sigma8"]).warnings[0]
