"""A user's simulator in a worker: each result depends on its point, its seed and its recorded files alone."""

import contextlib
import json
import math
import os
import sys
import textwrap

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.config.compatibility import describe_simulator_changes, describe_summary_changes
from lensloop.orchestrator.config.record import decode_config_record, encode_config_record
from lensloop.orchestrator.config_loading import load_config, simulate_mock_observation
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
from lensloop.simulators.user.ledger import DependencyLedger

CONFIG = """
[parameters]
a = {{ uniform = [0, 1] }}
[observation]
mock = {{ a = 0.5 }}
[budget]
simulations = 20
[simulator]
{simulator}
"""
HEADER = "import os, random, subprocess, time\nfrom pathlib import Path\nimport numpy as np\n"


def write_project(directory, code="", files=(), simulator='python = "wrapper.py:simulate"'):
    files = {
        "wrapper.py": HEADER + textwrap.dedent(code),
        "run.toml": CONFIG.format(simulator=simulator),
        **dict(files),
    }
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    return directory / "run.toml"


@pytest.fixture
def start_worker():
    with contextlib.ExitStack() as stack:
        yield lambda spec: stack.enter_context(contextlib.closing(Worker(spec)))


def run_seeds(worker, *seeds, wait=math.inf):
    return worker.run_simulations([SimulationRequest(seed, {"a": 0.5}, seed) for seed in seeds], 120, wait)


def get_vectors(report):
    assert [outcome.message + outcome.output for outcome in report.finished if outcome.message] == [], report.load_error
    return [outcome.summary[0].tolist() for outcome in report.finished]


def test_concurrent_calls_share_no_files(tmp_path, start_worker):
    code = """
    Path("compiled").write_text("7")
    def simulate(params, seed):
        is_clean = not os.path.exists("out/previous")
        subprocess.run(f"sed -i s/SEED/{seed}/ params.ini; echo {seed} > out/previous", shell=True, check=True)
        Path(__file__).with_name("beside.txt").write_text(str(seed))
        Path(f"out/snapshot_{seed}.txt").write_text("kept")
        barrier = Path(os.environ["LENSLOOP_CONFIG_DIR"], "../barrier")
        (barrier / str(seed)).mkdir(parents=True)
        while len(os.listdir(barrier)) < 2: time.sleep(0.01)
        names = ["params.ini", "beside.txt", "out/previous", "compiled", "../shared/offset"]
        return [is_clean, *(float(Path(name).read_text()) for name in names)]
    """
    files = {"params.ini": "SEED", "beside.txt": "0", "out/readme": "", "../shared/offset": "3"}
    spec = load_config(write_project(tmp_path / "run", code, files)).simulator_spec
    first, second = start_worker(spec), start_worker(spec)
    run_seeds(first, 11, wait=0)
    assert get_vectors(run_seeds(second, 22, 33)) == [[1, 22, 22, 22, 7, 3], [1, 33, 33, 33, 7, 3]]
    assert get_vectors(run_seeds(first)) == [[1, 11, 11, 11, 7, 3]]
    assert {name: (tmp_path / "run" / name).read_text() for name in files} == files
    assert {path.name for path in (tmp_path / "run/out").iterdir()} == {
        "readme",
        *(f"snapshot_{seed}.txt" for seed in (11, 22, 33)),
    }


def test_identity_is_files_really_read(tmp_path, start_worker, monkeypatch):
    code = f"""
    import sys; sys.path.append("../lib")
    import physics
    def simulate(params, seed):
        if seed < 0: np.load("unread.npy")
        open("run.log", "a").write("call"); open({str(tmp_path / "calls")!r}, "a").write("call")
        open("stale.ini", "w").write("1"); open("stale.ini").read(); open("run.toml").read()
        subprocess.run("./job.sh && halofit", shell=True, check=True)
        return [float(open(f"nz_{{1}}.dat").read()), float(open({str(tmp_path / "mask")!r}).read())]
    def summarise(maps, params, seed):
        return maps["map"] * float(open("weights" + ".txt").read())
    """
    program = "#!/bin/sh\ntrue\n"
    job = f"#!/bin/sh\nN=a\n./$N.out; cat in/$N; $(dirname $0)/../bin/nbody >> {tmp_path}/log\n"
    read = {"job.sh": job, "a.out": program, "in/a": "", "nz_1.dat": "1", "../lib/physics.py": ""}
    read |= {"../bin/nbody": program, str(tmp_path / "mask"): "1", str(tmp_path / "path/halofit"): program}
    unread = {"unread.npy": "", "run.log": "", "stale.ini": "", "notes.txt": "", "../log": "", "../calls": ""}
    keys = 'python = "wrapper.py:simulate"\nsummarise = "wrapper.py:summarise"'
    config = write_project(tmp_path / "run", code, read | unread | {"weights.txt": "2"}, keys)
    monkeypatch.setenv("PATH", f"{tmp_path / 'path'}{os.pathsep}{os.environ['PATH']}")
    inputs = load_config(config)
    report = run_seeds(start_worker(inputs.simulator_spec), 1, 2)
    assert get_vectors(report) == [[2, 2]] * 2
    dependencies = report.finished[0].dependencies
    assert dependencies == report.finished[1].dependencies
    assert set(dependencies["simulator"]) == {*read, "wrapper.py"}

    stored = decode_config_record(*encode_config_record(inputs.with_dependencies(dependencies)))
    for name in [*unread, "weights.txt"]:
        (config.parent / name).write_text("3")
    assert describe_simulator_changes(stored, load_config(config)) == []
    assert describe_summary_changes(stored, load_config(config)) == ["the file weights.txt changed"]
    for name in read:
        (config.parent / name).write_text("# rebuilt")
    assert set(describe_simulator_changes(stored, load_config(config))) == {f"the file {name} changed" for name in read}
    assert describe_simulator_changes(load_config(config).inherit_dependencies(stored), load_config(config)) == []


def test_edit_during_run_reaches_no_worker(tmp_path, start_worker):
    script = '#!/bin/sh\ncat "$(dirname "$0")/gain.cfg" "$(dirname "$0")/tables/bias" > "$1"\n'
    files = {"job.sh": script, "gain.cfg": "1\n", "tables/bias": "2"}
    config = write_project(tmp_path, files=files, simulator='command = ["./job.sh", "{output}"]')
    spec = load_config(config).simulator_spec.with_snapshot(is_local=True)
    early_worker = start_worker(spec)
    assert get_vectors(run_seeds(early_worker, 1)) == [[1, 2]]
    write_project(tmp_path, files={"job.sh": script + "exit 1", "gain.cfg": "5\n", "tables/bias": "6"})
    assert get_vectors(run_seeds(early_worker, 2)) == get_vectors(run_seeds(start_worker(spec), 3)) == [[1, 2]]


def test_edit_outside_workspace_is_detected(tmp_path, start_worker):
    code = f"def simulate(params, seed): return np.loadtxt({str(tmp_path / 'gain')!r})"
    inputs = load_config(write_project(tmp_path / "run", code, {"../gain": "1"}))
    worker, ledger = start_worker(inputs.simulator_spec), DependencyLedger(inputs.sources)
    assert all(ledger.accept(outcome.dependencies) for outcome in run_seeds(worker, 1, 2).finished)
    (tmp_path / "gain").write_text("2")
    assert not ledger.accept(run_seeds(worker, 3).finished[0].dependencies)


def test_absolute_input_of_command_script_is_dependency(tmp_path, start_worker):
    gain_path, log_path = str(tmp_path / "gain.dat"), str(tmp_path / "log")
    code = (
        f"import sys; open({log_path!r}, 'a').write('call'); open(sys.argv[1], 'w').write(open({gain_path!r}).read())"
    )
    command = json.dumps([sys.executable, "wrapper.py", "{output}"])
    config = write_project(tmp_path / "run", code, {gain_path: "4"}, f"command = {command}")
    (outcome,) = run_seeds(start_worker(load_config(config).simulator_spec), 1).finished
    assert set(outcome.dependencies["simulator"]) == {"wrapper.py", gain_path}


def test_shared_generators_depend_on_seed_alone(tmp_path, start_worker):
    code = """
    np.random.seed(3); random.seed(3)
    RNG, LEGACY = np.random.default_rng(3), np.random.RandomState(3)
    def simulate(params, seed):
        own = [np.random.RandomState(seed).rand(), np.random.default_rng(seed).random()]
        return [np.random.rand(), random.random(), RNG.random(), LEGACY.rand(), *own]
    """
    spec = load_config(write_project(tmp_path, code)).simulator_spec
    vectors = get_vectors(run_seeds(start_worker(spec), 1, 2, 3))
    assert get_vectors(run_seeds(start_worker(spec), 3, 1)) == [vectors[2], vectors[0]]
    assert len(np.unique(vectors)) == 18


def test_program_killed_from_outside_is_rerun(tmp_path, start_worker):
    code = """
    def simulate(params, seed):
        if seed == 1: subprocess.run(["sh", "-c", "kill -KILL $$"], check=True)
        if seed == 2: os.system("sh -c 'kill -TERM $$'; exit $?"); open("missing")
        if seed == 3: subprocess.run(["sh", "-c", "kill -KILL $$"])
        if seed == 4: subprocess.run(["sleep", "100"], timeout=0.01)
        if seed == 5: subprocess.run(["sh", "-c", "kill -SEGV $$"], check=True)
        return [1.0]
    """
    report = run_seeds(start_worker(load_config(write_project(tmp_path, code)).simulator_spec), 1, 2, 3, 4, 5, 6)
    assert [outcome.row for outcome in report.killed] == [1, 2, 3]
    assert [outcome.message.partition(":")[0] for outcome in report.finished] == [
        "TimeoutExpired",
        "CalledProcessError",
        "",
    ]


def test_failed_row_output_has_no_padding(tmp_path, start_worker):
    code = "def simulate(params, seed): print('log ' * 50 if seed == 1 else 'short'); return seed % 2 or None"
    report = run_seeds(start_worker(load_config(write_project(tmp_path, code)).simulator_spec), 1, 2)
    assert report.finished[1].output == "short\n"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.c_[np.arange(1, 21), rng.random(20)]", r"shape \(20, 2\) with an increasing first column"),
        ("np.c_[np.tile([30, 90, 270], 3), rng.random((9, 2))]", r"shape \(9, 3\), and column 1 is the same"),
        ("np.geomspace(1, 9, 6), rng.random(6)", r"shape \(2, 6\), and row 1 is the same"),
    ],
)
def test_output_with_coordinates_is_refused(tmp_path, expression, message):
    code = f"def simulate(params, seed): rng = np.random.default_rng(seed); return {expression}"
    with pytest.raises(lensloop.BAD_INPUT, match=message):
        simulate_mock_observation(load_config(write_project(tmp_path, code)))


def test_realisations_of_increasing_vector_are_accepted(tmp_path):
    script = "import sys, numpy as np; rng = np.random.default_rng(int(sys.argv[1]))\n"
    script += "np.savetxt(sys.argv[2], np.arange(5) + rng.random((3, 5)))"
    command = json.dumps([sys.executable, "-c", script, "{seed}", "{output}"])
    assert simulate_mock_observation(
        load_config(write_project(tmp_path, simulator=f"command = {command}"))
    ).observed.shape == (5,)
