"""Runs on external maps: from a function, a command, and the table of a finished suite."""

import sys

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.config_loading import load_config
from lensloop.simulators.runner import SimulationRunner
from tests.support import cases
from tests.support.inputs.external_maps import Z_EDGES, make_external_simulator, sample_overdensities, write_cosmogrid
from tests.support.local_runs import local_learner, run_locally  # noqa: F401

CONFIG = """\
[parameters]
omega_m = {{ uniform = [0.2, 0.4] }}
amplitude = {{ uniform = [0.5, 1.5] }}
{parameters}
[simulator]
{keys}
[survey]
nside = 16
galaxies_per_arcmin2 = 5
shape_noise = 0.27
smail = [{{ z0 = 0.45, alpha = 4, beta = 3 }}, {{ z0 = 0.7, alpha = 6, beta = 3 }}]
[observation]
mock = {{ omega_m = 0.3, amplitude = 1.0{mock} }}
[budget]
simulations = 16
"""
SIMULATOR = """\
import sys
import numpy as np

def simulate(params, seed):
    assert "a_ia" not in params
    return {"delta": (params["amplitude"] * row for row in np.load("delta.npy")), "z_edges": np.linspace(0, 1.8, 25)}

if __name__ == "__main__":
    np.save(sys.argv[2], 0.02 * float(sys.argv[1]) * np.load(sys.argv[3])[:2])
"""
FAST_PARAMETERS = "a_ia = { uniform = [-3, 3], fast = true }\nm1 = { normal = [0, 0.01], fast = true }"
POINT = {"omega_m": 0.3, "amplitude": 0.9}


@pytest.fixture
def write_config(tmp_path):
    np.save(tmp_path / "delta.npy", sample_overdensities())
    (tmp_path / "simulator.py").write_text(SIMULATOR)

    def write(keys, parameters="", mock=""):
        (tmp_path / "run.toml").write_text(CONFIG.format(keys=keys, parameters=parameters, mock=mock))
        return tmp_path / "run.toml"

    return write


@pytest.fixture
def suite_config(write_config, tmp_path):
    counts, lines = np.round(500 * (1 + sample_overdensities())).astype(np.uint16), ["Omega_m,amplitude,Comment,path"]
    for index, omega_m in enumerate([0.3, *np.linspace(0.21, 0.39, 18)]):
        write_cosmogrid(tmp_path / f"run {index}.npz", np.roll(counts, index, axis=0))
        lines.append(f"{omega_m},{1 + 0.02 * index},a run,run {index}.npz")
    (tmp_path / "runs.csv").write_text("\n".join(lines) + "\n")
    return write_config('suite = "runs.csv"\noutput = "shells"\nfast_draws = 3', FAST_PARAMETERS, ", a_ia = 1.0")


def test_function_of_shells_gets_fast_systematics(write_config):
    config = write_config('python = "simulator.py:simulate"\noutput = "shells"', FAST_PARAMETERS, ", a_ia = 1.0")
    params, output = POINT | {"a_ia": 2.0, "m1": 0.01}, {"delta": 0.9 * sample_overdensities(), "z_edges": Z_EDGES}
    result = lensloop.simulate(config, params, 3)
    simulator = make_external_simulator(output)
    np.testing.assert_allclose(result["kappa"], simulator.maps(POINT, 0)["kappa"], atol=1e-8)
    assert result["summary"].shape == (1, len(simulator.feature_names))


def test_command_writes_convergence(write_config):
    command = [sys.executable, "simulator.py", "{amplitude}", "{output}", "delta.npy"]
    result = lensloop.simulate(write_config(f'command = {command}\noutput = "convergence"'), POINT, 3)
    expected = make_external_simulator(0.02 * 0.9 * sample_overdensities()[:2], kind="convergence")({}, 3)
    np.testing.assert_allclose(result["summary"], expected, rtol=1e-4)


@pytest.mark.usefixtures("local_learner")
def test_suite_is_run_at_its_own_points_except_the_mock(suite_config, tmp_path):
    simulations = run_locally(suite_config, tmp_path / "run.zarr").simulations
    amplitudes = simulations.theta.sel(parameter="amplitude").values
    assert len(set(amplitudes)) == 16 and set(np.round(amplitudes, 6)) <= set(np.round(1 + 0.02 * np.arange(1, 19), 6))
    assert simulations.summary.shape[:2] == (16, 6) and np.isfinite(simulations.summary).all()


@pytest.mark.parametrize(
    ("name", "old", "new", "pattern"),
    [
        ("runs.csv", "run 3.npz", "run 99.npz", r"runs.csv, line 5: .*run 99.npz does not exist"),
        ("runs.csv", "run 3.npz", "run 4.npz", "for several points"),
        ("runs.csv", "0.21,1.02", "0.3,1.0", "lines 2 and 3 have the same parameters"),
        ("runs.csv", ",path", ",location", "expected one text column called path"),
        ("runs.csv", "amplitude,Comment", "w,Comment", "no column amplitude"),
        ("run.toml", "amplitude = 1.0", "amplitude = 1.01", "observation.mock: .* the nearest is at omega_m = 0.3"),
        ("run.toml", "[0.5, 1.5] }", "[0.5, 1.5], fast = true }", "amplitude cannot be fast"),
        ("run.toml", '"shells"', '"convergence"', 'a_ia needs output = "shells"'),
        ("run.toml", 'output = "shells"', "", "simulator.output is missing"),
        ("run.toml", 'suite = "runs.csv"', 'python = "simulator.py:simulate"\nsummarise = "a.py:f"', "conflicts with"),
    ],
)
def test_invalid_config_is_refused_before_simulating(suite_config, name, old, new, pattern):
    cases.replace_text(suite_config.with_name(name), old, new)
    with pytest.raises(lensloop.BAD_INPUT, match=pattern):
        load_config(suite_config)


def test_identical_shells_at_two_points_have_one_digest(suite_config, tmp_path):
    """The driver compares digests to detect a simulator that caches by seed, whose kernels would still differ."""
    spec = load_config(suite_config).simulator_spec
    spec.suite["paths"][1] = spec.suite["paths"][0]
    runner = SimulationRunner(spec, tmp_path)
    points = [dict(zip(spec.suite["names"], row, strict=True)) | {"a_ia": 0, "m1": 0} for row in spec.suite["values"]]
    digests = [runner.run(point, 1, False, matched_row=0).digest for point in points[:3]]
    assert digests[0] == digests[1] != digests[2]


def test_built_in_cheap_simulator_and_inspection_share_the_survey(write_config):
    keys = 'python = "simulator.py:simulate"\noutput = "shells"\n[cheap_simulator]\nmodel = "gaussian"'
    config = write_config(keys, FAST_PARAMETERS, ", a_ia = 1.0")
    config.write_text(config.read_text().replace("amplitude", "sigma_8"))
    inspection = lensloop.inspect(config)
    assert inspection.facts["features"] == len(load_config(config).feature_names)
    assert inspection.facts["summaries"]["p_value"] > 1e-3
