"""Weight columns, tempering, and samplers whose rows are not posterior samples."""

import numpy as np
import pandas as pd
import pytest

import lensloop
from tests.support.inputs import chains
from tests.support.inputs.chains import MEAN, NAMES, STD, matches_posterior, read_error


def write_csv(directory, points, **columns):
    pd.DataFrame(dict(zip(NAMES, points.T, strict=True)) | columns).to_csv(path := directory / "run.csv", index=False)
    return path


@pytest.mark.parametrize("name", ["logwt", "log_w", "LogW", "ln_weight", "wt", "Weights", "posterior_weight"])
def test_weight_column_is_applied(name, tmp_path):
    points, log_likelihood, log_weights = chains.sample_nested()
    column = log_weights + 900 if name.lower().startswith("l") else np.exp(log_weights)
    path = write_csv(tmp_path, points, logl=log_likelihood, **{name: column})
    assert matches_posterior(result := lensloop.read_samples(path))
    assert result.names == NAMES
    assert matches_posterior(lensloop.read_samples(dict(pd.read_csv(path).items()), NAMES))


def test_multiplicity_column_is_applied(tmp_path):
    rng = np.random.default_rng(0)
    whitened = rng.normal(0, 1.5, (20_000, 3))
    counts = rng.poisson(9 * np.exp(-np.square(whitened).sum(1) * (1 - 1.5**-2) / 2))
    points, counts = (MEAN + STD * whitened)[counts > 0], counts[counts > 0]
    assert matches_posterior(lensloop.read_samples(write_csv(tmp_path, points, multiplicity=counts), NAMES))
    assert "'visits'" in read_error(write_csv(tmp_path, points, visits=counts))
    assert not matches_posterior(lensloop.read_samples(write_csv(tmp_path, points), NAMES))


@pytest.mark.parametrize(
    ("name", "transform"),
    [("log10_weight", lambda x: x / np.log(10)), ("w", np.exp), ("p", np.exp), ("x", np.copy), ("-logw", np.negative)],
)
def test_possible_weight_column_is_refused(name, transform, tmp_path):
    points, _, log_weights = chains.sample_nested()
    assert repr(name) in read_error(write_csv(tmp_path, points, **{name: transform(log_weights)}))


def test_dark_energy_parameter_is_not_a_weight(tmp_path):
    points, _ = chains.sample_markov(3000, 0)
    path = write_csv(tmp_path, points, w=np.random.default_rng(0).normal(-1, 0.1, 3000), step=np.arange(1, 3001))
    assert lensloop.read_samples(path).names == [*NAMES, "w"]


def test_redundant_weight_columns_count_once(tmp_path):
    points, _, log_weights = chains.sample_nested()
    path = write_csv(tmp_path, points, weight=np.exp(log_weights), log_weight=log_weights + 3)
    assert matches_posterior(lensloop.read_samples(path, NAMES))
    assert "not proportional" in read_error(
        write_csv(tmp_path, points, weight=np.exp(log_weights), logw=log_weights / 2)
    )


def test_dead_points_without_weights_are_refused(tmp_path):
    points, log_likelihood, log_weights = chains.sample_nested()
    assert "dead points" in read_error(write_csv(tmp_path, points, logl=log_likelihood))
    assert "dead points" in read_error(write_csv(tmp_path, points))
    rows = np.sort(np.random.default_rng(0).choice(len(points), 2000, p=np.exp(log_weights)))
    assert matches_posterior(lensloop.read_samples(write_csv(tmp_path, points[rows], logl=log_likelihood[rows]), NAMES))


def test_prior_draws_are_accepted_only_as_prior(tmp_path):
    whitened = np.random.default_rng(0).uniform(-10, 10, (3000, 3))
    points, log_posterior = MEAN + STD * whitened, -np.square(whitened).sum(1) / 2
    path = chains.write_cosmosis(tmp_path, "apriori", points, [("post", log_posterior)])
    assert "apriori" in read_error(path)
    assert lensloop.components(chains.write_getdist(tmp_path), path, NAMES).linear.eigenvalues[0] > 25
    assert "prior draws" in read_error(write_csv(tmp_path, points, logpost=log_posterior))


@pytest.mark.parametrize("sampler", ["grid", "fisher", "list", "annealer"])
def test_other_cosmosis_sampler_is_refused(sampler, tmp_path):
    points, log_posterior = chains.sample_markov(500, 0)
    assert sampler in read_error(chains.write_cosmosis(tmp_path, sampler, points, [("post", log_posterior)]))


def test_cobaya_evaluate_output_is_refused(tmp_path):
    root = chains.write_cobaya(tmp_path)
    (tmp_path / "run.updated.yaml").write_text("sampler:\n  evaluate: {N: 2000}\n")
    assert "evaluate" in read_error(root)


def sample_tempered(temperature, seed=0):
    points, tempered_log_posterior = chains.sample_markov(12_000, seed, autocorrelation=0.2)
    return MEAN + (points - MEAN) * np.sqrt(temperature), tempered_log_posterior - 40


def test_temperature_is_measured_from_cobaya_columns(tmp_path):
    def write_part(number, temperature):
        points, log_posterior = sample_tempered(temperature, number)
        ones = np.ones(len(points))
        rows = np.c_[ones, -log_posterior, points, 3 * ones, -2 * (temperature * log_posterior + 3)]
        header = "weight minuslogpost omegam sigma8 h minuslogprior chi2"
        np.savetxt(tmp_path / f"run.{number}.txt", rows, "%.8g", header=header)

    write_part(1, 3)
    assert matches_posterior(lensloop.read_samples(tmp_path / "run", NAMES))
    write_part(2, 1)
    assert "run.2.txt has temperature 1" in read_error(tmp_path / "run")


def test_getdist_temperature_property_is_applied(tmp_path):
    points, log_posterior = sample_tempered(2)
    np.savetxt(tmp_path / "run.txt", np.c_[np.ones(len(points)), -log_posterior, points], "%.8g")
    (tmp_path / "run.paramnames").write_text("\n".join(NAMES))
    assert not matches_posterior(lensloop.read_samples(tmp_path / "run", NAMES))
    (tmp_path / "run.properties.ini").write_text("temperature = 2.0\n")
    assert matches_posterior(lensloop.read_samples(tmp_path / "run", NAMES))


def test_tempered_table_is_reweighted_or_filtered(tmp_path):
    (points, log_posterior), (cold_points, _) = sample_tempered(2), sample_tempered(1, seed=1)
    path = write_csv(tmp_path, points, tempered_post=log_posterior, post=2 * log_posterior)
    assert matches_posterior(lensloop.read_samples(path, NAMES))
    path = write_csv(tmp_path, np.r_[cold_points, points], beta=np.repeat([1, 0.5], len(points)))
    assert matches_posterior(result := lensloop.read_samples(path, NAMES))
    assert "beta = 1" in result.warnings[0]
