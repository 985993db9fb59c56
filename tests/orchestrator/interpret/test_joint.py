"""A store's likelihood, learned by the real learner, inside Cobaya."""

import cobaya
import numpy as np
import pytest
import yaml

import lensloop
from lensloop.orchestrator.interpret.joint import cobaya_info
from tests.support import cases


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    """Its priors are correlated, and about as strong as its data."""
    directory, rng = tmp_path_factory.mktemp("joint"), np.random.default_rng(0)
    config = cases.write_case(directory, budget=0)
    cases.replace_text(config, "a = { uniform = [-1, 1] }", "a = { normal = [0, 0.1], correlation = { b = 0.7 } }")
    cases.replace_text(config, "b = { uniform = [-1, 1] }", "b = { normal = [-0.1, 0.1] }")
    theta = rng.normal([0, -0.1], 0.1, (200, 2))
    np.savetxt(directory / "suite.txt", np.c_[theta, rng.normal(np.c_[theta, theta.sum(1)], 0.1)], header="a b x y z")
    lensloop.import_simulations(directory / "run.zarr", directory / "suite.txt", config=config)
    return lensloop.resume(directory / "run.zarr")


def test_cobaya_model_reproduces_store_posterior(completed_run):
    mean, std = (
        np.array([moments[name] for name in "ab"])
        for moments in (completed_run.posterior.mean, completed_run.posterior.std)
    )
    info = yaml.safe_load(yaml.safe_dump(cobaya_info(completed_run.store.location, {"a": "alpha"})))
    model = cobaya.get_model(info)
    assert list(model.parameterization.sampled_params()) == ["alpha", "b"]
    points = mean + std * np.mgrid[-4:4:15j, -4:4:15j].reshape(2, -1).T
    results = [model.logposterior(point) for point in points]

    def matches_store_posterior(log_posteriors):
        weights = np.exp(np.subtract(log_posteriors, max(log_posteriors)))
        shift = (np.average(points, 0, weights) - mean) / std
        return max(abs(shift)) < 0.05 and np.allclose(np.diag(np.cov(points.T, aweights=weights, ddof=0)), std**2, 0.1)

    assert matches_store_posterior([result.logpost for result in results])
    assert not matches_store_posterior([result.logpost - result.logpriors[1] for result in results])


@pytest.mark.parametrize(("rename", "cause"), [({"z": "y"}, "infers only a, b"), ({"a": "print(1)"}, "Python name")])
def test_invalid_rename_is_refused(completed_run, rename, cause):
    with pytest.raises(lensloop.BAD_INPUT, match=cause):
        cobaya_info(completed_run.store.location, rename)
