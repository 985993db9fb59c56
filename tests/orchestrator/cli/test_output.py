"""What the commands write to standard output."""

import inspect
import json
import sys

import pytest

from lensloop.orchestrator.cli import app
from tests.support import cases

NOISY_LIBRARY = """
import atexit, ctypes, os, subprocess, sys
import lensloop
from lensloop.orchestrator.cli import main

def get_status(store):
    print("python")
    sys.__stdout__.write("original stream\\n")
    os.write(1, b"descriptor\\n")
    ctypes.CDLL(None).printf(b"buffered C\\n")
    subprocess.run(["echo", "subprocess"])
    atexit.register(print, "exit handler")
    return {"state": "finished"}

lensloop.status = get_status
main()
"""


def test_library_output_goes_to_stderr_with_json(shell):
    process = shell.execute(sys.executable, "-c", NOISY_LIBRARY, "status", "run.zarr", "--json")
    assert json.loads(process.stdout) == {"state": "finished"}
    expected = {"python", "original stream", "descriptor", "buffered C", "subprocess", "exit handler"}
    assert set(process.stderr.splitlines()) == expected


def test_every_json_command_returns_its_object_to_main():
    signatures = [inspect.signature(app[name].default_command) for name in app if name[0] != "-"]
    annotations = [signature.return_annotation for signature in signatures if "json" in signature.parameters]
    assert len(annotations) >= 5 and None not in annotations


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("", "(1, 3), that is 1 realisation of 3 features"),
        ("x = rng.random((4, 5))", "(4, 5), that is 4 realisations of 5 features"),
    ],
)
def test_simulate_prints_summary_shape(cli, tmp_path, body, expected):
    config, output_path = cases.write_case(tmp_path, body), tmp_path / "one.npz"
    exit_status, stdout, _ = cli("simulate", config, "--at", "a=0", "b=0", "--seed", 1, "--out", output_path)
    assert (exit_status, stdout) == (0, f"Wrote {output_path}: summary has shape {expected}.\n")
