"""What a user's simulator writes by a relative path is saved, and reaches no other call."""

import contextlib

from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.execution.processes.worker import SimulationRequest, Worker

CONFIG = '[parameters]\na = { uniform = [0, 1] }\n[simulator]\npython = "wrapper.py:simulate"\n'
WRAPPER = """\
import logging, os, subprocess

logging.basicConfig(filename="import.txt", level="INFO", format="%(message)s")
logging.info("imported")
logging.getLogger().addHandler(logging.FileHandler("empty_on_import.txt"))

def simulate(params, seed):
    visible_count = sum(map(os.path.exists, ["last.txt", "built.ini", "lensloop-outputs", "maps"]))
    logging.info(seed)
    print(seed, file=open("calls", "a"), flush=True)
    for name in ("built.ini", "base.ini"):
        print(seed, file=open(name, "a"), flush=True)
    script = f"echo {seed} | tee last.txt >> job.log; echo {seed} >> old.txt; mkdir maps; echo > maps/{seed + 100}.txt"
    subprocess.run(script, shell=True, check=True)
    line_count = len(subprocess.check_output(["cat", "built.ini", "base.ini"]).split())
    return [visible_count, line_count]
"""


def test_logs_and_outputs_are_saved_and_inputs_are_unchanged(tmp_path):
    for name, text in {"run.toml": CONFIG, "wrapper.py": WRAPPER, "old.txt": "0\n", "base.ini": "0\n"}.items():
        (tmp_path / name).write_text(text)
    for seeds in ([11, 22], [33]):
        with contextlib.closing(Worker(load_config(tmp_path / "run.toml", for_run=False).simulator_spec)) as worker:
            report = worker.run_simulations([SimulationRequest(seed, {"a": 0.5}, seed) for seed in seeds], 120, 120)
        assert [outcome.summary.tolist() for outcome in report.finished] == [[[0, 3]]] * len(seeds)
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix not in (".py", ".toml")]
    assert {str(path.relative_to(tmp_path)): " ".join(path.read_text().split()) for path in written} == {
        "import.txt": "imported 11 22 imported 33",
        "empty_on_import.txt": "11 22 33",
        "calls": "11 22 33",
        "old.txt": "0 11 22 33",
        "base.ini": "0",
        "lensloop-outputs/base.ini": "0 33",
        "lensloop-outputs/built.ini": "33",
        "lensloop-outputs/last.txt": "33",
        "lensloop-outputs/job.log": "11 22 33",
        **{f"lensloop-outputs/maps/{seed + 100}.txt": "" for seed in (11, 22, 33)},
    }
