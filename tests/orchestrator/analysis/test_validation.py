import json

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import read_stored_config
from lensloop.orchestrator.state.analyses import read_validations
from lensloop.orchestrator.state.reader import open_reader
from lensloop.orchestrator.suites.mocks import read_mocks
from lensloop.storage.errors import CorruptStoreError
from lensloop.storage.reader import Store
from lensloop.storage.writer import borrow_writer


def test_mocks_give_exact_posteriors_coverage_bias_and_shift(problem, cli, tmp_path):
    rng, sigma = np.random.default_rng(1), problem.sigma
    theta = rng.normal([0.3, -0.2], sigma, (100, 2))
    vectors = theta @ problem.slopes + rng.standard_normal((100, 6))
    np.savez(tmp_path / "mocks.npz", a=theta[:, 0], b=theta[:, 1] - 2 * sigma, summary=vectors)
    np.savetxt(tmp_path / "paired.txt", vectors + 0.5 * sigma * problem.slopes[0])
    arguments = ("--mocks", tmp_path / "mocks.npz", "--paired", tmp_path / "paired.txt", "--json")
    result = json.loads(cli("validate", problem.store, *arguments)[1])
    means = np.array([[posterior[name]["mean"] for name in "ab"] for posterior in result["posteriors"]])
    assert abs(means - vectors @ problem.slopes.T * sigma**2).max() < 0.4 * sigma and not result["outside"]
    assert abs(result["bias"]["a"]["sigma"]) < 3 * result["bias"]["a"]["error"] < 0.4
    assert result["coverage"]["a"]["68"]["fraction"] == pytest.approx(0.68, abs=0.12)
    # The stated true values of b are wrong by 2σ.
    assert result["bias"]["b"]["sigma"] == pytest.approx(2, abs=0.35)
    assert result["coverage"]["b"]["68"]["fraction"] < 0.3
    assert [result["shift"][name]["sigma"] for name in "ab"] == pytest.approx([0.5, 0], abs=0.06)
    assert result["joint_shift"]["sigma"] == pytest.approx(0.5, abs=0.06)


def test_held_out_simulations_are_calibrated(problem):
    result = lensloop.validate(problem.store)
    assert result["count"] > 200
    for name in "ab":
        assert abs(result["bias"][name]["sigma"]) < 3 * result["bias"][name]["error"]
        assert result["coverage"][name]["95"]["fraction"] == pytest.approx(0.95, abs=0.04)


def test_distant_mock_is_reported_while_store_is_in_use(problem, caplog):
    with borrow_writer(Store(problem.store)):
        result = lensloop.validate(problem.store, [problem.observed, problem.observed + 40])
    assert result["outside"] == [1] and "outside the region" in caplog.text and "cannot be stored" in caplog.text


def test_file_formats_keep_order_and_repeats(problem, tmp_path):
    inputs, names = read_stored_config(Store(problem.store)), problem.feature_names
    vectors = np.random.default_rng(0).standard_normal((2, 6))[[0, 1, 0]]
    theta = np.array([[0.1, 0.2], [0.3, 0.4], [0.1, 0.2]])
    np.save(tmp_path / "plain.npy", vectors)
    np.savez(tmp_path / "plain.npz", summary=vectors)
    np.savetxt(tmp_path / "reversed.csv", vectors[:, ::-1], delimiter=",", header=",".join(names[::-1]), comments="")
    np.savetxt(tmp_path / "suite.txt", np.c_[theta, [5, 6, 5], vectors], header=" ".join(["A b seed", *names]))
    for name in ("plain.npy", "plain.npz", "reversed.csv", "suite.txt"):
        mocks = read_mocks(tmp_path / name, inputs, ())
        np.testing.assert_array_equal(mocks.vectors, vectors)
        assert (mocks.theta is None) == (name != "suite.txt")
    assert mocks.theta.tolist() == theta.tolist() and mocks.groups.tolist() == [0, 1, 0]

    np.savetxt(tmp_path / "short.txt", vectors[:, 1:])
    np.savetxt(tmp_path / "gap.txt", np.where(np.eye(3, 6, -1), np.nan, vectors))
    np.savetxt(tmp_path / "partial.txt", np.c_[theta[:, 0], vectors], header=" ".join(["a", *names]))
    for name, cause in (("short", "rows of 6 values"), ("gap", "mock 2"), ("partial", "no column b")):
        with pytest.raises(lensloop.BAD_INPUT, match=cause):
            lensloop.validate(problem.store, tmp_path / f"{name}.txt")
    with pytest.raises(lensloop.BAD_INPUT, match="expected 3, one for each"):
        lensloop.validate(problem.store, vectors, paired=vectors[:2])
    np.savetxt(tmp_path / "permuted.txt", np.c_[theta, vectors][[1, 0, 2]], header=" ".join(["a b", *names]))
    with pytest.raises(lensloop.BAD_INPUT, match="in another order"):
        lensloop.validate(problem.store, tmp_path / "suite.txt", paired=tmp_path / "permuted.txt")


def test_writer_restores_corrupt_validation(problem):
    lensloop.validate(problem.store, problem.observed)
    for path in ("validations/zarr.json", "validations/0/mean/c/0/0"):
        (problem.store / path).write_bytes(b"corrupt")
    with pytest.raises(CorruptStoreError):
        read_validations(open_reader(problem.store))
    with borrow_writer(Store(problem.store)):
        (record,) = read_validations(open_reader(problem.store))
    assert record.means[0] == pytest.approx([0.3, -0.2], abs=0.3 * problem.sigma)
