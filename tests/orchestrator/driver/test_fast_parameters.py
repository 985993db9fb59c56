"""Fast parameters: their draws, their seeds, their stored values, and further draws on kept maps."""

import itertools
import json

import numpy as np
import pytest
import xarray

import lensloop
from lensloop.orchestrator.campaign.history import read_simulations
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError, RunError
from lensloop.simulators.fast_stage import generate_fast_seed
from lensloop.storage.writer import Writer
from tests.support import cases
from tests.support.local_runs import local_learner, run_locally  # noqa: F401

pytestmark = pytest.mark.usefixtures("local_learner")
CONFIG = """\
seed = 1
[parameters]
a = { uniform = [-1, 1] }
m = { uniform = [-1, 1], fast = true }
twice_m = { derived = "2 * m" }
[observation]
mock = { a = 0.2, m = 0.5 }
[budget]
simulations = 22
[simulator]
python = "stages.py:simulate"
summarise = "stages.py:summarise"
fast_draws = 3
matched_seeds = true
keep_maps = true
"""
STAGES = """\
import json, os
import numpy as np

def simulate(params, seed):
    with open(os.environ["LENSLOOP_CONFIG_DIR"] + "/calls.txt", "a") as calls:
        print(json.dumps(params), file=calls)
    return params["a"] + 0.1 * np.random.default_rng(seed).standard_normal(1)

def summarise(maps, params, seed):
    maps["map"] += params["m"]
    return [maps["map"][0], params["twice_m"], seed, np.random.random()]
"""


def write_case(directory):
    (directory / "stages.py").write_text(STAGES)
    (directory / "run.toml").write_text(CONFIG)
    return directory / "run.toml"


def read_results(store):
    return lensloop.open(store).simulations[["theta", "seed", "realisations", "summary", "fast"]].load()


def test_draws_and_redraws_survive_interruption_at_any_commit(tmp_path, monkeypatch):
    config = write_case(tmp_path)
    run = run_locally(config, tmp_path / "unbroken.zarr")
    rows = read_results(tmp_path / "unbroken.zarr")
    calls = [json.loads(line) for line in (tmp_path / "calls.txt").read_text().splitlines()]
    assert [list(params) for params in calls] == [["a"]] * 23, "the budget and the mock, with no fast parameter"
    assert run.observed[1] == 1.0
    assert rows.realisations.min() == 3 < rows.realisations.max() and len(set(rows.seed.values)) < 22
    for row, count in enumerate(rows.realisations.values):
        vectors, m = rows.summary.values[row, :count], rows.fast.values[row, :count, 0]
        assert len(set(m)) == len(set(vectors[:, 3])) == count and m[0] == rows.theta.values[row, 1]
        np.testing.assert_allclose(vectors[:, :2], np.c_[run.maps(row)["map"] + m, 2 * m])
        assert vectors[:, 2].tolist() == [generate_fast_seed(int(rows.seed[row]), index) for index in range(count)]
    np.testing.assert_equal(read_simulations(run.store, 22).fast, rows.fast.values)

    # Each attempt fails between the data and the count of its first commit of this kind.
    write_columns, interrupted = Writer._write_columns, set()

    def fail_once(writer, indices, **values):
        key = (len(writer.manifest.rounds), *values)
        if (
            key[1:] in (("realisations",), ("status",))
            and np.any(values[key[1]])
            and key[0] == 2
            and key not in interrupted
        ):
            interrupted.add(key)
            raise OSError("interrupted")
        write_columns(writer, indices, **values)

    monkeypatch.setattr(Writer, "_write_columns", fail_once)
    for attempt in itertools.count():
        try:
            run_locally(config, tmp_path / "resumed.zarr")
            break
        except OSError:
            assert attempt < 2
    assert len(interrupted) == 2
    xarray.testing.assert_identical(read_results(tmp_path / "resumed.zarr"), rows)

    # New summaries of the kept maps have the same draws.
    cases.replace_text(config, "stages.py:summarise", "other.py:summarise")
    (tmp_path / "other.py").write_text(STAGES)
    lensloop.import_simulations(tmp_path / "new.zarr", tmp_path / "unbroken.zarr", config=config)
    xarray.testing.assert_identical(read_results(tmp_path / "new.zarr"), rows)


def test_cached_slow_stage_is_detected_although_vectors_differ(tmp_path):
    config = write_case(tmp_path)
    cases.replace_text(
        tmp_path / "stages.py", 'return params["a"] +', 'return simulate.__dict__.setdefault(str(seed), params["a"]) +'
    )
    cases.replace_text(config, "keep_maps = true", "")
    with pytest.raises(RunError, match="by seed alone"):
        run_locally(config, tmp_path / "run.zarr")


def test_command_gives_maps_to_one_draw_in_simulate(tmp_path):
    config = write_case(tmp_path)
    cases.replace_text(config, 'python = "stages.py:simulate"', 'command = ["sh", "-c", "echo {a} > {output}"]')
    cases.replace_text(tmp_path / "stages.py", 'maps["map"][0]', 'maps["map"][0, 0]')
    summary = lensloop.simulate(config, {"a": 0.25, "m": 0.5}, 7)["summary"]
    assert summary[:, :3].tolist() == [[0.75, 1.0, generate_fast_seed(7, 0)]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            'summarise = "stages.py:summarise"\nfast_draws = 3\nmatched_seeds = true\nkeep_maps = true',
            "",
            "needs a fast stage",
        ),
        ('python = "stages.py:simulate"', 'command = ["echo", "{twice_m}", "{output}"]', "receive the fast {twice_m}"),
        ("fast_draws = 3", "fast_draws = 0", "simulator.fast_draws"),
    ],
)
def test_invalid_fast_stage_is_refused(tmp_path, old, new, message):
    cases.replace_text(config := write_case(tmp_path), old, new)
    with pytest.raises(InputError, match=message):
        load_config(config)


@pytest.fixture
def manual_config(tmp_path):
    """A config with one slow and one fast parameter, and nothing to run."""
    (tmp_path / "observed.txt").write_text("0.1 0.2\n")
    (tmp_path / "run.toml").write_text(
        CONFIG.replace("mock = { a = 0.2, m = 0.5 }", 'vector = "observed.txt"').partition("python")[0]
        + "fast_draws = 3\nmatched_seeds = true\n"
    )
    return tmp_path / "run.toml"


def test_draws_by_hand_may_arrive_in_parts(manual_config, tmp_path):
    store, results = tmp_path / "run.zarr", tmp_path / "results.txt"
    count = lensloop.propose(store, tmp_path / "batch.txt", config=manual_config)
    header, batch = (
        (tmp_path / "batch.txt").read_text().partition("\n")[0],
        np.loadtxt(tmp_path / "batch.txt", skiprows=1),
    )
    assert header == "a m seed fast_seed" and len(batch) == 3 * count
    assert batch[:3, 3].tolist() == [generate_fast_seed(int(batch[0, 2]), index) for index in range(3)]
    table = np.hstack([batch, np.random.default_rng(0).random((len(batch), 2))]).reshape(count, 3, -1)
    for part, expected in ((table[:, 1:], (count, 0, 0)), (table[:, :1], (0, count, 0)), (table, (0, 0, count))):
        np.savetxt(results, np.concatenate(part), header=f"{header} x1 x2")
        counts = lensloop.import_simulations(store, results)
        assert (counts.proposed, counts.added, counts.known) == expected
    rows = read_results(store)
    np.testing.assert_equal(np.dstack([rows.fast, rows.summary]), table[:, [1, 2, 0]][..., [1, 4, 5]])
    table[..., 4] += 1
    np.savetxt(results, np.concatenate(table), header=f"{header} x1 x2")
    with pytest.raises(InputError, match="results never change"):
        lensloop.import_simulations(store, results)


def test_suite_has_one_value_for_each_realisation(manual_config, tmp_path):
    rng, store = np.random.default_rng(0), tmp_path / "run.zarr"
    a, m, summary = rng.uniform(-1, 1, 20), rng.uniform(-1, 1, (20, 4)), rng.random((20, 4, 2))
    m[0, 0], summary[0, 0] = np.nan, np.nan
    np.savez(tmp_path / "suite.npz", a=a, m=m, summary=summary)
    assert lensloop.import_simulations(store, tmp_path / "suite.npz", config=manual_config).added == 20
    m[0], summary[0] = np.roll(m[0], -1), np.roll(summary[0], -1, axis=0)
    np.testing.assert_equal(np.dstack([read_results(store).fast, read_results(store).summary]), np.dstack([m, summary]))

    table = np.dstack([np.tile(a[:, None], 4), m, summary])[1:].reshape(-1, 4)
    np.savetxt(tmp_path / "suite.txt", rng.permutation(table), "%g", header="a m x1 x2")
    assert lensloop.import_simulations(store, tmp_path / "suite.txt").known == 19

    cases.replace_text(manual_config, ", fast = true", "")
    for source, message in (("suite.npz", "fast = true may be"), ("run.zarr", "set fast = true in parameters.m")):
        with pytest.raises(InputError, match=message):
            lensloop.import_simulations(tmp_path / "slow.zarr", tmp_path / source, config=manual_config)
    with pytest.raises(InputError, match="fast parameters changed from m to none"):
        lensloop.resume(store, config=manual_config)
