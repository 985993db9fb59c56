"""Runs with no Ray: `propose`, `import`, and what `resume` lets a config change."""

import csv
import json
import shutil

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution.ray_backend import connection as cluster
from lensloop.storage.outcome import Outcome
from tests.support import cases


@pytest.fixture(autouse=True)
def _forbid_ray(monkeypatch, stub_learner):
    monkeypatch.setattr(cluster.Connection, "__init__", lambda *_: pytest.fail("Ray was started"))


def simulate_vectors(theta, seed=0):
    return np.column_stack([theta, theta.sum(axis=1)]) + np.random.default_rng(seed).normal(0, 0.1, (len(theta), 3))


def write_suite(path, count=30, half_width=1.0):
    theta = np.random.default_rng(count).uniform(-half_width, half_width, (count, 2))
    np.savetxt(path, np.column_stack([theta, simulate_vectors(theta)]), header="a b x y z")
    return theta


@pytest.fixture
def config(tmp_path):
    return cases.write_case(tmp_path, budget=0)


@pytest.fixture
def store(config, tmp_path):
    """A finished run on an imported suite."""
    write_suite(tmp_path / "suite.txt")
    lensloop.import_simulations(tmp_path / "run.zarr", tmp_path / "suite.txt", config=config)
    lensloop.resume(tmp_path / "run.zarr")
    return tmp_path / "run.zarr"


def test_propose_and_import_complete_a_run(cli, tmp_path):
    config, store, batch = cases.write_case(tmp_path), tmp_path / "run.zarr", tmp_path / "batch.csv"
    cases.replace_text(config, '[simulator]\npython = "simulator.py:simulate"', "")
    seeds = []
    while "Finished" not in cli("propose", store, "--out", batch, "--config", config)[1]:
        header, *rows = csv.reader(batch.read_text().splitlines())
        assert header == ["a", "b", "c", "seed"]
        # Some results come late, in another order, and one has failed.
        table = np.array(rows, float)[::-1][:15]
        results = np.column_stack([table, simulate_vectors(table[:, :2], len(seeds))])
        results[0, -1] = results[0, -1] if seeds else np.nan
        np.savetxt(tmp_path / "results.txt", results, fmt="%.10g", header="a b c seed x y z")
        assert f"{len(table)} proposed and 0 others" in cli("import", store, tmp_path / "results.txt")[1]
        assert f"Left out {len(table)}" in cli("import", store, tmp_path / "results.txt")[1]
        seeds += table[:, 3].tolist()
    status = json.loads(cli("status", store, "--json")[1])
    assert (status["state"], status["simulations"]["done"], status["simulations"]["failed"]) == ("finished", 39, 1)
    rows = lensloop.open(store).simulations
    assert sorted(rows.seed.values) == sorted(seeds)
    assert (rows.origin == 1).all()


def test_seedless_results_match_by_point_and_wrong_points_are_rejected(tmp_path):
    store, table = tmp_path / "run.zarr", tmp_path / "batch.txt"
    count = lensloop.propose(store, table, config=cases.write_case(tmp_path))
    batch = np.loadtxt(table, skiprows=1)
    np.savetxt(table, np.column_stack([batch[:, [1, 0, 3]], simulate_vectors(batch[:, :2])]), header="a b seed x y z")
    with pytest.raises(lensloop.BAD_INPUT, match="was proposed at"):
        lensloop.import_simulations(store, table)
    assert lensloop.status(store)["state"] == "interrupted"
    np.savetxt(table, np.column_stack([simulate_vectors(batch[:, :2]), batch[:, [1, 0]]]), "%.6f", header="x y z B A")
    assert lensloop.import_simulations(store, table).proposed == count


def test_results_with_rounded_seeds_match_by_point(tmp_path):
    store, table = tmp_path / "run.zarr", tmp_path / "batch.txt"
    count = lensloop.propose(store, table, config=cases.write_case(tmp_path))
    batch = np.loadtxt(table, skiprows=1)
    np.savetxt(table, np.c_[batch, simulate_vectors(batch[:, :2])], "%g", header="a b c seed x y z")
    assert lensloop.import_simulations(store, table).proposed == count
    assert lensloop.import_simulations(store, table).known == count


def test_import_is_idempotent_and_uses_no_budget(store, tmp_path):
    assert lensloop.import_simulations(store, tmp_path / "suite.txt").known == 30
    assert lensloop.status(store)["state"] == "finished"
    write_suite(tmp_path / "more.txt", 20)
    assert lensloop.import_simulations(store, tmp_path / "more.txt").added == 20
    run = lensloop.resume(store)
    assert run.status()["simulations"].items() >= {"done": 50, "imported": 50, "budget": 0}.items()
    assert run.store.manifest.rounds[-1]["uses"] == 50


def test_later_table_features_are_aligned_by_name(store, tmp_path):
    np.savetxt(tmp_path / "more.txt", [[3, 0.5, 2, 0.1, 1]], header="Z b y a x")
    lensloop.import_simulations(store, tmp_path / "more.txt")
    assert lensloop.open(store).simulations.summary[-1, 0].values.tolist() == [1, 2, 3]


def test_rows_with_equal_point_are_grouped_as_realisations(config, tmp_path):
    theta = np.random.default_rng(0).uniform(-1, 1, (20, 2))
    summary = np.stack([simulate_vectors(theta, 1), simulate_vectors(theta, 2)], axis=1)
    np.savetxt(tmp_path / "a.txt", np.r_[np.c_[theta, summary[:, 0]], np.c_[theta, summary[:, 1]]], header="a b x y z")
    np.savez(tmp_path / "b.npz", a=theta[:, 0], b=theta[:, 1], summary=summary)
    for name in ("a.txt", "b.npz"):
        lensloop.import_simulations(tmp_path / f"{name}.zarr", tmp_path / name, config=config)
        np.testing.assert_array_equal(lensloop.open(tmp_path / f"{name}.zarr").simulations.summary, summary)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0 1 2 3", "has no header"),
        ("a x y z\n0 1 2 3", "has no column b"),
        ("a b id x y z\n0 0 7 1 2 3", "vectors of 4 values, but the observation has 3"),
        ("a b c x y z\n0 0 2.6 1 2 3", "c is not always 2.5"),
        ("a b seed\n0 0 1", "has no data vectors"),
        ("a b x1 x10 x2\n0 0 1 2 3", "has x10 before x2"),
        ("a b x y z\n0 nan 1 2 3", "b is not finite in row 1"),
    ],
)
def test_invalid_table_is_rejected_before_store_creation(cli, config, tmp_path, text, message):
    (tmp_path / "bad.txt").write_text(text)
    code, _, err = cli("import", tmp_path / "run.zarr", tmp_path / "bad.txt", "--config", config)
    assert code == 2
    assert message in err
    assert not (tmp_path / "run.zarr").exists()


def test_prior_beyond_suite_support_is_rejected(config, tmp_path):
    write_suite(tmp_path / "suite.txt", 100, half_width=0.4)
    lensloop.import_simulations(tmp_path / "run.zarr", tmp_path / "suite.txt", config=config)
    with pytest.raises(lensloop.BAD_INPUT, match="beyond the"):
        lensloop.resume(tmp_path / "run.zarr")
    cases.replace_text(config, "[-1, 1]", "[-0.4, 0.4]")
    assert lensloop.resume(tmp_path / "run.zarr", config=config).status()["state"] == "finished"


def test_new_observation_reuses_every_simulation(store, config, tmp_path):
    before = lensloop.status(store)
    (tmp_path / "observed.txt").write_text("-0.6 0.6 0")
    lensloop.import_simulations(tmp_path / "other.zarr", store, config=config)
    other, same = lensloop.resume(tmp_path / "other.zarr").status(), lensloop.resume(store, config=config).status()
    assert other["posterior"] == same["posterior"]
    assert other["posterior"]["a"]["mean"] < 0 < before["posterior"]["a"]["mean"]
    assert [entry["config"] for entry in lensloop.open(store).store.manifest.rounds] == [0, 1]


def test_resume_accepts_narrower_prior_and_rejects_wider(store, config):
    cases.replace_text(config, "a = { uniform = [-1, 1]", "a = { uniform = [-0.5, 1]")
    assert lensloop.resume(store, config=config).status()["round"] == 1
    cases.replace_text(config, "[-0.5, 1]", "[-2, 1]")
    with pytest.raises(lensloop.BAD_INPUT, match=r"parameters\.a reaches"):
        lensloop.resume(store, config=config)
    assert lensloop.status(store)["state"] == "finished"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("simulator.py", "0.1 *", "0.2 *", "the file simulator.py changed"),
        ("run.toml", "c = 2.5", "c = 2.6", "parameters.c changed from 2.5 to 2.6"),
        ("run.toml", "c = 2.5", "c = { uniform = [2, 3] }", "free parameters changed from a, b to a, b, c"),
        ("run.toml", ":simulate", ":np", "simulator.python changed"),
        ("run.toml", "seed = 1", "seed = 2", "seed changed"),
        ("observed.txt", "0.2", "0.2 0.2", "the observation has 4 values"),
    ],
)
def test_resume_error_names_incompatible_change(cli, store, config, file, old, new, message):
    cases.replace_text(config.with_name(file), old, new)
    code, _, err = cli("resume", store, *(["--config", config] if file != "simulator.py" else []))
    assert code == 2
    assert message in err


def test_same_simulator_flag_accepts_edit_and_store_is_relocatable(cli, store, tmp_path_factory):
    cases.replace_text(store.with_name("simulator.py"), "import os,", "# A comment.\nimport os,")
    assert cli("import", store.with_name("other.zarr"), store, "--config", store.with_name("run.toml"))[0] == 2
    assert cli("resume", store, "--same-simulator")[0] == 0
    moved = shutil.move(store, tmp_path_factory.mktemp("elsewhere"))
    shutil.rmtree(store.parent)
    assert "Finished" in cli("resume", moved)[1]


def test_import_recomputes_summaries_from_stored_maps(tmp_path):
    config = cases.write_case(tmp_path, budget=0, keys='summarise = "summary.py:summarise"\nkeep_maps = true')
    (tmp_path / "summary.py").write_text("def summarise(maps, params, seed): return maps['map']")
    result = lensloop.simulate(config, {"a": 0.5, "b": 0.5}, 1)
    campaign = Campaign.create(tmp_path / "old.zarr", load_config(config))
    outcome = Outcome(0, result["summary"], maps={"map": result["map"]})
    campaign.add_import(np.full((1, 2), 0.5), np.ones(1, int), [outcome], {"priors": []})
    campaign.close()
    np.testing.assert_array_equal(lensloop.open(tmp_path / "old.zarr").maps(0)["map"], result["map"])

    cases.replace_text(tmp_path / "summary.py", "maps['map']", "maps['map'][:2] * params['c']")
    (tmp_path / "observed.txt").write_text("1 2")
    with pytest.raises(lensloop.BAD_INPUT, match="summarise its maps anew"):
        lensloop.resume(tmp_path / "old.zarr", config=config)
    lensloop.import_simulations(tmp_path / "new.zarr", tmp_path / "old.zarr", config=config)
    np.testing.assert_array_equal(
        lensloop.open(tmp_path / "new.zarr").simulations.summary[0, 0], result["map"][:2] * 2.5
    )
    assert cases.read_call_seeds(tmp_path) == [1]
