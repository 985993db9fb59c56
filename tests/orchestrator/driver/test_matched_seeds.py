"""Points that share one seed, in a run and by hand."""

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign.history import read_simulations
from lensloop.orchestrator.campaign.matched_seeds import describe_repeated_result
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.seeds import generate_matched_seed, generate_mock_seed, generate_row_seeds
from lensloop.orchestrator.errors import InputError, RunError
from lensloop.simulators.result_digest import compute_result_digest
from tests.support import cases
from tests.support.local_runs import local_learner, run_locally  # noqa: F401

pytestmark = pytest.mark.usefixtures("local_learner")
MATCHED_SEED, KEYS = generate_matched_seed(1), "matched_seeds = true"
PARAMETERS = {"a": {"uniform": [-1, 1]}, "b": {"uniform": [-1, 1]}}


def test_matched_seed_is_no_other_seed():
    assert MATCHED_SEED not in [generate_mock_seed(1), *generate_row_seeds(1, 10**6, np.zeros(0, int))]


def test_only_built_in_models_match_by_default(tmp_path):
    user = {"parameters": PARAMETERS, "simulator": {"python": "a.py:f"}}
    built_in = parse_config((cases.ROOT / "configs/demo.toml").read_text())
    assert not parse_config(user).uses_matched_seed and built_in.uses_matched_seed
    assert parse_config(lensloop.init(tmp_path).read_text()).uses_matched_seed


def test_rows_share_seed_and_keep_their_own_files(tmp_path):
    config = cases.write_case(tmp_path, 'np.save(f"x_{seed}.npy", x)', budget=24, keys=KEYS)
    run = run_locally(config, tmp_path / "run.zarr")
    rows = run.simulations.load()
    is_matched = rows.seed.values == MATCHED_SEED
    assert is_matched[:16].sum() >= 8 and is_matched[16:].any()
    assert len(set(rows.seed.values)) == 1 + np.sum(~is_matched)
    assert not is_matched[:2].any() and np.array_equal(*rows.theta[:2])
    np.testing.assert_array_equal(read_simulations(run.store, 24).seeds, rows.seed)
    for row, seed in enumerate(rows.seed.values):
        directory = tmp_path / "lensloop-outputs" / f"row_{row}" if is_matched[row] else tmp_path
        np.testing.assert_array_equal(np.load(directory / f"x_{seed}.npy"), rows.summary[row, 0])


def test_cache_by_seed_stops_run_before_any_fit(tmp_path):
    config = cases.write_case(tmp_path, "x = simulate.__dict__.setdefault(str(seed), x)", keys=KEYS)
    for _ in range(2):
        with pytest.raises(RunError, match=rf"rows \d+ and \d+ have the seed {MATCHED_SEED}.*by seed alone"):
            run_locally(config, tmp_path / "run.zarr")
    assert len(lensloop.open(tmp_path / "run.zarr").store.manifest.rounds) == 1
    with pytest.raises(RunError, match="by seed alone"):
        lensloop.import_simulations(tmp_path / "new.zarr", tmp_path / "run.zarr", config=config)


def test_matched_seed_that_always_fails_is_abandoned(tmp_path):
    config = cases.write_case(tmp_path, f"assert seed != {MATCHED_SEED}", keys=KEYS)
    rows = run_locally(config, tmp_path / "run.zarr").simulations
    assert set(rows["round"].values[rows.status == 2]) == {0}


def test_ignored_seed_is_detected_in_matched_design(tmp_path):
    with pytest.raises(RunError, match="same vector for different seeds"):
        run_locally(cases.write_case(tmp_path, "x = np.array([a, b, a + b])", keys=KEYS), tmp_path / "run.zarr")


@pytest.mark.parametrize(
    ("values", "is_flagged"),
    [([1.5, 2.5, 1.5], True), ([1.5, 2.5, 3.5], False), ([1, 2, 3, 4, 5, 6, 7, 7], False), ([1, 2] * 4, True)],
)
def test_equal_counts_need_more_evidence_than_equal_floats(values, is_flagged):
    digests = np.array([compute_result_digest({"summary": np.array([float(value)])}) for value in values])
    columns = {"digest": digests, "theta": np.random.default_rng(0).random((len(values), 2)), "seed": 0 * digests}
    assert bool(describe_repeated_result(parse_config({"parameters": PARAMETERS}), columns)) == is_flagged


@pytest.fixture
def batch(tmp_path):
    """The first batch, (a, b, c, seed), of a store whose `[simulator]` runs nothing."""
    config = cases.write_case(tmp_path, budget=24, keys=KEYS)
    cases.replace_text(config, 'python = "simulator.py:simulate"', "")
    lensloop.propose(tmp_path / "run.zarr", tmp_path / "batch.txt", config=config)
    return np.loadtxt(tmp_path / "batch.txt", skiprows=1)


def import_results(directory, table, header="a b c seed", number_format="%.17g"):
    np.savetxt(directory / "results.txt", table, number_format, header=f"{header} x1 x2 x3")
    return lensloop.import_simulations(directory / "run.zarr", directory / "results.txt")


@pytest.mark.parametrize("number_format", ["%.17g", "%g"])
def test_results_by_hand_reach_their_rows_in_any_order(batch, tmp_path, number_format):
    vectors = np.random.default_rng(0).random((len(batch), 3))
    table = np.random.default_rng(1).permutation(np.hstack([batch, vectors]))
    assert np.sum(batch[:, 3] == MATCHED_SEED) > len(batch) / 2
    assert import_results(tmp_path, table[:7], number_format=number_format).proposed == 7
    counts = import_results(tmp_path, table, number_format=number_format)
    assert (counts.proposed, counts.known, counts.added) == (len(batch) - 7, 7, 0)
    np.testing.assert_allclose(lensloop.open(tmp_path / "run.zarr").simulations.summary[:, 0], vectors, rtol=1e-5)


def test_results_by_hand_are_refused_if_cached_or_ambiguous(batch, tmp_path):
    vectors = np.array([np.random.default_rng(int(seed)).random(3) for seed in batch[:, 3]])
    with pytest.raises(InputError, match="by seed alone"):
        import_results(tmp_path, np.hstack([batch, vectors]))
    with pytest.raises(InputError, match="add the column `seed`"):
        import_results(tmp_path, np.hstack([batch[:, :3], vectors]), header="a b c")
    assert cases.count_finished_rows(tmp_path / "run.zarr") == 0
