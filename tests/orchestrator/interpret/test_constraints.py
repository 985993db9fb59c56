"""Derived parameters, quoted constraints and chain priors of one fitted store, against quadrature of its likelihood."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

import lensloop
from lensloop.learners.analysis.marginals import summarise_marginal
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError

PARAMETERS = {
    "a": {"uniform": [-1, 1], "latex": r"\alpha_{\rm x}"},
    "b": {"uniform": [0, 1]},
    "c": {"normal": [0, 0.2]},
    "total": {"derived": "a + c", "latex": r"\Sigma", "bounds": [-2, 0.3]},
}
CONFIG = {"parameters": PARAMETERS, "observation": {"vector": [0.2, -0.05, 0.4]}, "budget": {"simulations": 0}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`b` has an upper limit, and the maximum of the posterior lies on the cut on `total`."""
    directory, rng = tmp_path_factory.mktemp("constraints"), np.random.default_rng(0)
    a, b, c = rng.uniform([-1, 0, -0.6], [1, 1, 0.6], (500, 3)).T
    np.savez(directory / "suite.npz", a=a, b=b, c=c, summary=rng.normal(np.c_[a, b, a + c], 0.1))
    lensloop.import_simulations(directory / "run.zarr", directory / "suite.npz", config=CONFIG)
    lensloop.propose(directory / "run.zarr", directory / "batch.txt")
    return lensloop.open(directory / "run.zarr")


@pytest.fixture(scope="module")
def quadrature(run):
    """Points (point, 4) that cover the posterior, and its log density there."""
    points = stats.qmc.Sobol(3, rng=0).random(2**16) * [1, 0.4, 1] + [-0.3, 0, -0.5]
    log_density = run.likelihood.log_prob(points) - points[:, 2] ** 2 / 0.08
    return np.c_[points, points[:, 0] + points[:, 2]], log_density


def compute_moments(values, log_density):
    weights = np.exp(log_density - log_density.max())
    return np.average(values, 0, weights), np.sqrt(np.diag(np.cov(values.T, aweights=weights)))


def test_derived_parameter_and_labels_reach_every_output(run, cli, tmp_path):
    assert list(run.status()["posterior"]) == ["a", "b", "c", "total"]
    assert "total" in run.check()["errors"]
    assert cli("export", run.store.location, "--chain", tmp_path / "chain", "--samples", 500)[0] == 0
    assert (tmp_path / "chain.paramnames").read_text().splitlines()[::3] == ["a\t\\alpha_{\\rm x}", "total*\t\\Sigma"]
    _, minus_log_posterior, *columns = np.loadtxt(tmp_path / "chain.txt").T
    assert columns[3] == pytest.approx(columns[0] + columns[2], abs=1e-12)
    expected = columns[2] ** 2 / 0.08 - run.likelihood.log_prob(np.transpose(columns[:3]))
    assert np.ptp(minus_log_posterior - expected) < 1e-9 < 1 < np.ptp(minus_log_posterior)
    panel = run.figure(params=["a", "total"]).axes[1]
    assert (panel.get_xlabel(), panel.get_ylabel()) == (r"$\alpha_{\rm x}$", r"$\Sigma$")
    assert lensloop.read_samples(run, ["total", "b"]).labels == [r"\Sigma", r"\mathrm{b}"]
    assert "<td>total</td>" in run._repr_html_() and run.posterior._repr_html_() in run._repr_html_()
    assert repr(run.posterior).startswith("<Posterior: a = 0.")


def test_constraints_match_quadrature(run, quadrature, cli):
    result, (values, log_density) = json.loads(cli("constraints", run.store.location, "--json")[1]), quadrature
    weights, std = np.exp(log_density - log_density.max()), compute_moments(*quadrature)[1]
    a, b, _, total = (entry["bounds"][1] for entry in result["parameters"].values())
    assert [bounds["kind"] for bounds in (a, b, total)] == ["interval", "upper_limit", "lower_limit"]
    assert np.average(values[:, 1] < b["upper_limit"], weights=weights) == pytest.approx(0.95, abs=0.01)
    ((low, high),) = a["hdi"]
    assert np.average((low < values[:, 0]) & (values[:, 0] < high), weights=weights) == pytest.approx(0.95, abs=0.01)
    mode = np.array(list(result["map"].values()))
    assert run.likelihood.log_prob(mode[:3]) - mode[2] ** 2 / 0.08 > log_density.max()
    assert mode[3] == pytest.approx(0.3, abs=0.01 * std[3])
    expected_merit = np.linalg.det(np.cov(values[:, :2].T, aweights=weights)) ** -0.5
    assert result["figures_of_merit"] == [{"parameters": ["a", "b"], "value": pytest.approx(expected_merit, rel=0.05)}]


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_highest_density_region_of_skewed_and_bimodal_samples(scale):
    levels, weights = (np.arange(20_000) + 0.5) / 20_000, np.ones(20_000)
    (skewed,) = summarise_marginal(scale * stats.gamma.ppf(levels, 3), weights, (0, 99 * scale), [0.68]).bounds
    assert np.divide(skewed.hdi, scale) == pytest.approx(np.array([[0.869, 3.842]]), abs=0.06)
    assert skewed.equal_tailed[0] / scale > 1.3
    two_modes = scale * (stats.norm.ppf(levels) + np.resize([-5, 5], len(levels)))
    (bimodal,) = summarise_marginal(two_modes, weights, (-20 * scale, 20 * scale), [0.68]).bounds
    assert np.divide(bimodal.hdi, scale) == pytest.approx(np.array([[-6, -4], [4, 6]]), abs=0.06)
    assert summarise_marginal(scale * levels, weights, (0, scale), [0.68]).bounds[0].kind == "unconstrained"


def test_chain_prior_matches_quadrature(run, quadrature, tmp_path):
    """The chain replaces the normal prior of `c`, and `a` and `b` keep theirs."""
    (values, log_density), rng = quadrature, np.random.default_rng(0)
    result = lensloop.combine(run, {"C": rng.normal(0.15, 0.05, 4000), "tau": rng.random(4000)})
    c = values[:, 2]
    mean, std = compute_moments(values, log_density + c**2 / 0.08 + stats.norm.logpdf(c, 0.15, 0.05))
    assert result.shared == ["c"] and 1000 < result.effective_samples < 4000
    assert np.all(abs(list(result.mean.values()) - mean) < 0.1 * std)
    assert list(result.std.values()) == pytest.approx(std, rel=0.06)
    assert abs(run.posterior.mean["a"] - mean[0]) > 0.5 * std[0]
    result.export(tmp_path / "joint")
    assert lensloop.read_samples(tmp_path / "joint", ["a"]).mean["a"] == pytest.approx(result.mean["a"])


@pytest.mark.parametrize(
    ("name", "mean", "std", "message"),
    [
        ("a", -0.8, 0.15, r"keeps \d+ of its \d+ effective samples"),
        ("a", 70, 1, "no row of the chain lies inside"),
        ("other", 0, 1, "varies none of a, b, c"),
    ],
)
def test_unusable_chain_prior_is_rejected(run, name, mean, std, message):
    with pytest.raises(lensloop.BAD_INPUT, match=message):
        lensloop.combine(run, {name: np.random.default_rng(0).normal(mean, std, 2000)})


def test_reconfiguration_keeps_fit_for_labels_and_blinds_every_output(run, cli, tmp_path):
    store = shutil.copytree(run.store.location, tmp_path / "run.zarr")

    def apply_config(entries, **tables):
        campaign = Campaign.open(store)
        try:
            inputs = load_config(CONFIG | tables | {"parameters": PARAMETERS | entries})
            campaign.apply_config(inputs, same_simulator=False)
        finally:
            campaign.close()

    apply_config({"b": {"uniform": [0, 1], "latex": r"\beta"}})
    assert lensloop.open(store).posterior.labels[1] == r"\beta"
    with pytest.raises(InputError, match=r"simulated only within \[-2.0, 0.3\]"):
        apply_config({"total": {"derived": "a + c"}})
    apply_config({}, blind=True)
    assert "<table>" not in lensloop.open(store)._repr_html_()
    for command in (
        ["constraints", store],
        ["combine", store, run.store.location],
        ["combine", run.store.location, store],
    ):
        exit_status, _, errors = cli(*command)
        assert exit_status == 2 and "lensloop unblind" in errors
    apply_config({"ratio": {"derived": "a / (1 + b)"}}, blind=True)
    assert not lensloop.status(store)["check"]
