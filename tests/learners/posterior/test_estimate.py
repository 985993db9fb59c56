import numpy as np
import pytest
from scipy import special, stats

from lensloop.learners.likelihood.ensemble import Ensemble, EnsembleLikelihood, Member
from lensloop.learners.numerics.basis import Basis, list_monomials
from lensloop.learners.posterior.grid import compute_grid_posterior
from lensloop.learners.posterior.sampler import sample_posterior
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from tests.support.inputs import toy_problems


def make_bimodal_likelihood(width):
    """Summaries (a², b, 0.3 a), observed at (0.25, 0, 0.03), give modes of unequal weight at a = ±0.5."""
    basis, mean = Basis(np.zeros(2), np.ones(2), list_monomials(2, 2)), np.zeros((6, 3))
    mean[3, 0], mean[2, 1], mean[1, 2] = 1, 1, 0.3
    log_variance, member = np.log([[width**2, width**2, 0.01]]), Member("mixture", mean, np.eye(3), 1e6)
    ensemble = Ensemble(basis, np.ones(2), log_variance, np.zeros((6, 1, 3)), [member])
    return EnsembleLikelihood(ensemble, np.zeros(1), np.array([[0.25, 0, 0.03]]))


@pytest.mark.parametrize("method", ["grid", "sampler"])
def test_narrow_modes_have_correct_weights(method):
    likelihood, coordinates, rng = (
        make_bimodal_likelihood(0.003),
        Coordinates(toy_problems.BOX),
        np.random.default_rng(0),
    )
    if method == "grid":
        estimate = compute_grid_posterior(likelihood, coordinates, 192, 0.45, 10_000, rng)
    else:
        estimate = sample_posterior(likelihood, coordinates, 10_000, True, rng)
    a, b = estimate.samples[0].T
    assert np.mean(a > 0) == pytest.approx(special.expit(0.9), abs=0.03)
    assert (abs(a).std(), b.std()) == pytest.approx((0.003, 0.003), rel=0.1) and estimate.method["passed"]
    # The first two summaries integrate to 1 over each mode, and the prior has an area of 4.
    evidence = np.sum(stats.norm.pdf([0.15, -0.15], 0.03, 0.1)) / 4
    assert estimate.log_evidence[0] == pytest.approx(np.log(evidence), abs=0.2)


def test_unmixed_chains_fail_r_hat(monkeypatch):
    monkeypatch.setattr("lensloop.learners.posterior.sampler.Chains.move_chains", lambda *arguments, **keywords: None)
    method = sample_posterior(
        make_bimodal_likelihood(0.003), Coordinates(toy_problems.BOX), 1, False, np.random.default_rng(0)
    ).method
    assert not method["passed"] and method["r_hat"] > 1.05


@pytest.mark.parametrize("has_mixture", [True, False])
def test_mixture_proposal_mixes_four_modes_in_five_parameters(has_mixture, monkeypatch):
    if not has_mixture:
        monkeypatch.setattr("lensloop.learners.posterior.sampler.MIXTURE_STEP", 0)
    powers = np.r_[list_monomials(5, 1), 2 * np.eye(5, dtype=int)[:2]]
    member = Member("mixture", np.eye(8)[:, 3:], np.eye(5), 1e6)
    basis, log_variance = Basis(np.zeros(5), np.ones(5), powers), np.full((1, 5), np.log(0.02**2))
    ensemble = Ensemble(basis, np.ones(5), log_variance, np.zeros((8, 1, 5)), [member])
    likelihood = EnsembleLikelihood(ensemble, np.zeros(1), np.array([[0, 0, 0, 0.4, 0.4]]))
    space = ParameterSpace({name: Parameter(uniform=(-1, 1)) for name in "abcde"})
    estimate = sample_posterior(likelihood, Coordinates(space), 20_000, False, np.random.default_rng(0))
    assert (estimate.method["effective_samples"] > 4000) == has_mixture
    if has_mixture:
        shares = np.bincount((estimate.samples[0, :, :2] > 0) @ [1, 2]) / 20_000
        assert estimate.method["passed"] and shares == pytest.approx([0.25] * 4, abs=0.03)
