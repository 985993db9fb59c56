"""Templates, checkpoint directories, and a simulator's own environment, in a worker."""

import contextlib
import dataclasses
import math
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.processes.subprocess_proxy import make_simulator_environment
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker
from lensloop.orchestrator.execution.single import simulate_point
from lensloop.simulators.user.fields import build_fields, substitute_fields
from tests.support import cases


def load_spec(directory, keys, files, body=""):
    config = cases.write_case(directory, body, keys=keys)
    if "command" in keys:
        cases.replace_text(config, 'python = "simulator.py:simulate"', "")
    for name, text in files.items():
        (directory / name).write_text(text, newline="")
    return dataclasses.replace(load_config(config).simulator_spec, work_directory=directory / "work")


def run_rows(spec, rows, a=0.1):
    """All rows have one seed, as matched rows do."""
    with contextlib.closing(Worker(spec)) as worker:
        requests = [SimulationRequest(row, {"a": a + row, "b": 0.5, "c": 2.5}, 7) for row in rows]
        return worker.run_simulations(requests, 60, math.inf)


@settings(derandomize=True, max_examples=50)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_fields_keep_full_precision(value):
    text = substitute_fields('{a} ${a} {{a}} {"a": 1}', build_fields({"a": value}, 1))
    assert (float(text.split()[0]), text.partition(" ")[2]) == (value, '${a} {a} {"a": 1}')


def test_command_gets_templates_environment_and_own_checkpoint(tmp_path):
    script = """
    . ./params.ini; cmp params.ini "$1" || exit 9
    [ -e "$CHECKPOINT/state" ] || { echo $A > "$CHECKPOINT/state"; exit 0; }
    echo $(cat "$CHECKPOINT/state") $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $LEVEL > $OUTPUT
    """
    template = "A={a}\nCHECKPOINT={checkpoint}\nOUTPUT={output}\n# \r\n"
    keys = """command = ["sh", "sim.sh", "params.ini"]\ntemplates = ["./params.ini"]\ncheckpoint = true\ncpus = 8
    setup = "source env.sh"\nenvironment = { OMP_NUM_THREADS = 2, LEVEL = "${BASE}5" }"""
    spec = load_spec(tmp_path, keys, {"sim.sh": script, "params.ini": template, "env.sh": "export BASE=4"})
    report = run_rows(spec, [0, 1, 0], a=1 / 3)
    assert [outcome.row for outcome in report.killed] == [0, 1]
    assert report.finished[0].summary.tolist() == [[1 / 3, 2, 2, 45]]
    assert {"env.sh", "params.ini"} <= report.finished[0].dependencies["simulator"].keys()
    assert run_rows(spec, [1]).finished[0].summary[0, 0] == 1 / 3 + 1
    assert (tmp_path / "params.ini").read_bytes() == template.encode()


def test_single_simulation_reruns_only_while_checkpoint_advances(tmp_path):
    script = 'n=$(ls "$1" | wc -l); [ $n -lt $3 ] && touch "$1/$n"; [ $n -lt 4 ] || echo $n > "$2"'
    keys = 'command = ["sh", "sim.sh", "{checkpoint}", "{output}", "{a}"]\ncheckpoint = true'
    spec = dataclasses.replace(load_spec(tmp_path, keys, {"sim.sh": script}), work_directory=None)
    assert simulate_point(spec, {"a": 4}, 1).summary.tolist() == [[4]]
    assert "wrote no {output} file" in simulate_point(spec, {"a": 2}, 1).message


def test_function_reads_template_and_checkpoint_is_no_dependency(tmp_path):
    body = """
    state = open(os.environ["LENSLOOP_CHECKPOINT_DIR"] + "/state").read()
    return [float(open("params.ini").read()), float(state)]
    """
    spec = load_spec(tmp_path, 'templates = ["params.ini"]\ncheckpoint = true', {"params.ini": "{a}"}, body)
    for row in (0, 1):
        (tmp_path / f"work/{row}/checkpoint").mkdir(parents=True)
        (tmp_path / f"work/{row}/checkpoint/state").write_text(str(row))
    outcomes = run_rows(spec, [0, 1]).finished
    assert [outcome.summary.tolist() for outcome in outcomes] == [[[0.1, 0]], [[1.1, 1]]]
    assert not any("state" in name for name in outcomes[1].dependencies["simulator"])


def test_function_runs_in_own_interpreter(tmp_path):
    body = """
    if a > 1: raise KeyError("halo")
    return [a, "lensloop" in sys.modules, np.random.rand()]
    """
    outcomes = run_rows(load_spec(tmp_path, f"interpreter = {sys.executable!r}", {}, body), [0, 0, 1]).finished
    assert outcomes[0].summary[0, :2].tolist() == [0.1, 0]
    assert outcomes[0].summary.tolist() == outcomes[1].summary.tolist()
    assert outcomes[2].summary is None and "KeyError: 'halo'" in outcomes[2].output


def test_failed_setup_is_load_error(tmp_path):
    report = run_rows(load_spec(tmp_path, 'setup = "module_typo load gadget\\ntrue"', {}), [0])
    assert not report.finished and "simulator.setup exited with status 127" in report.load_error
    assert "module_typo" in report.load_error


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.ini", "{aa}", "p.ini: {aa} is no parameter; did you mean {a}"),
        ("p.ini", "{a:.3f}", "full precision"),
        ("p.ini", "{checkpoint}", "checkpoint = true"),
        ("p.ini", "{output}", "is for commands"),
        ("p.ini", "a = $a", "has no field"),
        ("../p.ini", "{a}", "not a relative path inside"),
    ],
)
def test_invalid_template_error_names_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"simulator.templates: .*{message}"):
        load_spec(tmp_path / "case", f"templates = [{name!r}]", {name: text})


@pytest.mark.parametrize(("inherited", "expected"), [("4", "4"), ("64", "16"), ("", "16")])
def test_inherited_thread_count_is_kept_within_cpus(monkeypatch, inherited, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", inherited)
    assert make_simulator_environment(16, 0)["OMP_NUM_THREADS"] == expected


def test_jax_preallocates_only_on_unshared_gpu(monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.delenv(name, raising=False)
    assert [make_simulator_environment(1, gpus).get(name) for gpus in (0, 0.25, 1)] == ["false", "false", None]
    monkeypatch.setenv(name, "true")
    assert make_simulator_environment(1, 0.25)[name] == "true"
