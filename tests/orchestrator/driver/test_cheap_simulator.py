"""A cheap simulator alongside the expensive one, in end-to-end runs."""

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import read_simulations
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.simulators.runner import SimulationRunner
from tests.support import cases

CHEAP_SIMULATOR = """\
import numpy as np

def simulate(params, seed):
    return 100 + np.random.default_rng(seed).random(3)
"""


@pytest.fixture
def config(tmp_path):
    config = cases.write_case(tmp_path, budget=40, keys='[cheap_simulator]\npython = "cheap.py:simulate"')
    cases.replace_text(config, "[budget]", "[budget]\ncheap_ratio = 3")
    (tmp_path / "cheap.py").write_text(CHEAP_SIMULATOR)
    return config


def test_rows_use_their_simulator_and_only_expensive_rows_count(config, tmp_path, address):
    store = tmp_path / "run.zarr"
    run = lensloop.run(config, store, workers=2, address=address)
    is_cheap = run.simulations.summary.values[:, 0, 0] > 50
    assert (is_cheap == run.simulations.fidelity).all()
    assert (is_cheap == read_simulations(run.store, 160).cheap).all()
    counts = run.status()["simulations"]
    assert (counts["done"], counts["cheap"], counts["imported"], len(cases.read_call_seeds(tmp_path))) == (
        40,
        120,
        0,
        40,
    )
    assert RunViewModel(run.store).stats.total_count == 40

    cases.replace_text(tmp_path / "cheap.py", "100", "200")
    with pytest.raises(lensloop.BAD_INPUT, match=r"mix two simulators' results: the file cheap\.py changed"):
        lensloop.resume(store, simulations=44, address=address)
    assert lensloop.import_simulations(tmp_path / "new.zarr", store, config=config).added == 40

    cases.replace_text(tmp_path / "cheap.py", "200", "100")
    cases.replace_text(config, "cheap_ratio = 3", "cheap_ratio = 0")
    counts = lensloop.resume(store, config=config, simulations=44, workers=2, address=address).status()["simulations"]
    assert (counts["done"], counts["cheap"]) == (44, 120)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("100 +", "1 / 0 +", lensloop.FAILED_RUN, "the cheap simulator failed .* ZeroDivisionError"),
        ("random(3)", "random(4)", lensloop.BAD_INPUT, "the cheap simulator returned 4"),
    ],
)
def test_broken_cheap_simulator_costs_no_expensive_call(config, tmp_path, address, old, new, error, message):
    cases.replace_text(tmp_path / "cheap.py", old, new)
    with pytest.raises(error, match=message):
        lensloop.run(config, tmp_path / "run.zarr", workers=1, address=address)
    assert not cases.read_call_seeds(tmp_path)


def test_cheap_successes_do_not_mask_broken_expensive_simulator(config, tmp_path, address):
    cases.replace_text(tmp_path / "simulator.py", "return x", "return 1 / 0")
    with pytest.raises(lensloop.FAILED_RUN, match=r"the simulator failed .* ZeroDivisionError"):
        lensloop.run(config, tmp_path / "run.zarr", workers=1, address=address)


def test_built_in_model_can_be_cheap_simulator(tmp_path):
    text = (cases.ROOT / "configs" / "demo.toml").read_text()
    (tmp_path / "run.toml").write_text(text + '\n[cheap_simulator]\nmodel = "gaussian"\nrealisations = 3\n')
    simulation = SimulationRunner(load_config(tmp_path / "run.toml").simulator_spec, tmp_path)
    expensive, cheap = (
        simulation.run({"omega_m": 0.3, "sigma_8": 0.8}, 1, False, is_cheap)[0] for is_cheap in (False, True)
    )
    assert cheap.shape == (3, expensive.shape[1]) != expensive.shape
    assert np.isfinite(cheap).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [('python = "cheap.py:simulate"\ncpus = 2', "set simulator.cpus"), ('model = "gaussian"', "set simulator.model")],
)
def test_invalid_cheap_simulator_table_is_rejected(config, line, message):
    with pytest.raises(lensloop.BAD_INPUT, match=message):
        parse_config(config.read_text().replace('python = "cheap.py:simulate"', line))
