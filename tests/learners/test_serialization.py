import tarfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lensloop
from lensloop.learners.compressors.linear import Projection, fit_score
from lensloop.learners.errors import LearnerError
from lensloop.learners.records import Record
from lensloop.learners.round import learn_round, update_fit
from lensloop.learners.serialization import restore_fit
from lensloop.learners.settings import COMPRESSORS
from tests.support.inputs import toy_problems


def add_special_features(data):
    """Add a constant feature and a duplicate, and make the last feature span decades.

    The standardiser keeps 24 features, as in the other tests, which therefore share their compiled networks.
    """
    return np.column_stack([np.full(len(data), 7), -data[:, 0], data[:, :-1], np.exp(3 * data[:, -1])])


OBSERVED = add_special_features(toy_problems.OBSERVED[None])[0]
SIMULATIONS = toy_problems.simulate_around_truth(
    60, simulate=lambda theta, rng: add_special_features(toy_problems.simulate_linear(theta, rng))
)


def make_task(compressor):
    return toy_problems.make_task(OBSERVED, compressors=(compressor,), members=("mixture",) * 4)


@cache
def fit_round(compressor):
    return learn_round(make_task(compressor), SIMULATIONS, SIMULATIONS.theta[:0], 1, None)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_restored_compressor_reproduces_stored_summaries(compressor):
    record = fit_round(compressor)
    fit, expected = restore_fit(toy_problems.BOX, record), record.arrays["ensemble_observed"][1]
    assert fit.compressor.name == compressor and fit.standardiser.knee.any()
    assert np.flatnonzero(fit.standardiser.constant).tolist() == [0]
    np.testing.assert_allclose(fit.compress(OBSERVED[None])[:, 0], expected, rtol=1e-9, atol=1e-9)
    # Negative control: another data vector gives other summaries.
    assert not np.allclose(fit.compress(SIMULATIONS.summary[0])[:, 0], expected, atol=0.1)


def test_restored_likelihood_of_new_data_equals_that_of_original_fit(monkeypatch):
    fits = []

    def record_fit(*arguments):
        fits.append(update_fit(*arguments))
        return fits[-1]

    monkeypatch.setattr("lensloop.learners.round.update_fit", record_fit)
    restored, original = restore_fit(toy_problems.BOX, fit_round.__wrapped__("covariance")), fits[0][0]

    @settings(derandomize=True, max_examples=10, deadline=None)
    @given(st.integers(0, 2**31))
    def check_data_vector(seed):
        rng = np.random.default_rng(seed)
        points = rng.uniform(-1, 1, (5, 2))
        data = add_special_features(toy_problems.simulate_linear(points[:1], rng))
        summaries = original.model.cross_fit.compressors.compress_by_fold(original.training.standardiser(data))
        summaries = np.tile(summaries.mean(0), (4, 1))
        expected = replace(original.likelihood, observed=summaries)(points)
        np.testing.assert_allclose(restored.make_likelihood(data[0])(points), expected, rtol=1e-5)

    check_data_vector()


def test_round_of_released_store_is_restored(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "storage" / "formats" / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = lensloop.open(tmp_path / "run.zarr")
    posterior, observed = run.posterior, run.observed
    fit = restore_fit(posterior.space, Record(dict(posterior.arrays), dict(posterior.attrs)))
    np.testing.assert_allclose(fit.make_likelihood(observed).observed, posterior.arrays["ensemble_observed"][1])


class NonLinearProjection(Projection):
    def __call__(self, data):
        return np.arcsinh(data @ self.matrix)


@dataclass
class FeatureSelection:
    indices: np.ndarray

    def __call__(self, data):
        return data[:, self.indices]

    def arrays(self):
        return {"indices": self.indices}


def fit_projection(inputs):
    return fit_score(inputs)


def fit_non_linear_projection(inputs):
    return NonLinearProjection(fit_score(inputs).matrix)


def fit_feature_selection(inputs):
    return FeatureSelection(np.arange(inputs.size))


def test_user_projection_is_restored_after_verification():
    record = fit_round(f"{__name__}:fit_projection")
    summaries = restore_fit(toy_problems.BOX, record, OBSERVED).make_likelihood(OBSERVED).observed
    np.testing.assert_allclose(summaries, record.arrays["ensemble_observed"][1])
    with pytest.raises(LearnerError, match="observed is None"):
        restore_fit(toy_problems.BOX, record)


@pytest.mark.parametrize(
    ("function", "cause"), [("fit_non_linear_projection", "does not reproduce"), ("fit_feature_selection", "indices")]
)
def test_other_user_compressor_is_rejected(function, cause):
    with pytest.raises(LearnerError, match=f"cannot be restored.*{cause}"):
        restore_fit(toy_problems.BOX, fit_round(f"{__name__}:{function}"), OBSERVED)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((1, 28)), r"shape \(1, 28\).* 26 features"),
        (np.zeros(26), r"shape \(26,\)"),
        (np.zeros((0, 26)), r"shape \(0, 26\)"),
        (np.where(np.arange(26) == 4, np.nan, 0)[None], r"data\[0, 4\] is nan"),
    ],
)
def test_invalid_data_is_rejected(data, message):
    with pytest.raises(LearnerError, match=message):
        restore_fit(toy_problems.BOX, fit_round("score")).compress(data)


def test_round_without_fit_is_rejected():
    with pytest.raises(LearnerError, match="only proposals"):
        restore_fit(toy_problems.BOX, Record({}, {}))
