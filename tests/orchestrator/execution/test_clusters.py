"""Jobs, several nodes, Slurm and S3, and the addresses that Ray contacts."""

import os
import shlex
import sys
from pathlib import Path

import yaml

import lensloop
from lensloop.orchestrator.cli import app
from tests.support import cases, hosts
from tests.support.faults import trials

LOOPBACK = {"127.0.0.1", "::1"}


def test_local_run_on_s3_uses_only_loopback(tmp_path, s3, require_program):
    require_program("strace")
    store, trace = "s3://runs/local", tmp_path / "trace.txt"
    command = [cases.LENSLOOP, "run", cases.write_case(tmp_path), "--store", store, "--workers", 1]
    s3.execute(*trials.build_strace_prefix(trace), *command)
    assert s3.read_status(store)["simulations"]["done"] == 40
    assert trials.read_traced_addresses(trace, "bind") and trials.read_traced_addresses(trace) <= LOOPBACK


def test_trace_detects_other_addresses(tmp_path, s3, require_program):
    require_program("strace")
    script = "import socket; socket.create_server(('0.0.0.0', 0)); socket.socket().connect_ex(('127.0.0.9', 9))"
    s3.execute(*trials.build_strace_prefix(tmp_path / "trace.txt"), sys.executable, "-c", script)
    cases.wait_until(lambda: trials.read_traced_addresses(tmp_path / "trace.txt") == {"0.0.0.0", "127.0.0.9"}, 10)


def test_two_node_run_survives_loss_of_node_and_driver(tmp_path, require_program, cluster):
    """The shared cluster runs too, and a job must not connect to it instead of its own."""
    require_program("root", "strace")
    trace = tmp_path / "trace.txt"
    interrupted, uninterrupted, addresses = trials.run_two_node_trial(
        tmp_path, cases.STUB_LEARNER_ENVIRONMENT, trace_prefix=trials.build_strace_prefix(trace)
    )
    assert interrupted == uninterrupted
    assert trials.read_traced_addresses(trace, r"connect|send\w+") <= LOOPBACK | set(addresses)


def test_stopped_job_commits_results(cli, tmp_path, cluster, address, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{hosts.find_free_port()}")  # --address takes precedence.
    config, jobs_address = cases.write_case(tmp_path, "time.sleep(0.2)", 1000), cluster[2]
    job_id = cli("submit", config, "--store", "run.zarr", "--address", jobs_address, "--workers", 1)[1].strip()
    cases.wait_until(lambda: cases.count_finished_rows("run.zarr"))
    assert lensloop.status("run.zarr")["job"] == job_id
    assert job_id in cli("stop", "run.zarr", "--address", jobs_address)[1]
    cases.wait_until(lambda: cli("logs", job_id, "--address", jobs_address)[1].endswith(": stopped\n"), interval=0.5)
    assert "stopped by SIGTERM" in lensloop.logs(job_id, jobs_address)
    assert lensloop.open("run.zarr").store.heartbeat()["state"] == "interrupted"


def test_missing_token_and_invalid_addresses_are_reported(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "none"))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    run_arguments, port = (
        [cases.write_case(tmp_path), "--store", tmp_path / "run.zarr", "--address"],
        hosts.find_free_port(),
    )
    assert "needs a token" in cli("node")[2]
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    for command, message in [
        (["run", *run_arguments, f"127.0.0.1:{port}"], "no Ray head answers"),
        (["run", *run_arguments, f"http://127.0.0.1:{port}"], "expected HOST:PORT"),
        (["submit", *run_arguments, f"127.0.0.1:{port}"], "such as http://HEAD:8265"),
        (["submit", *run_arguments, f"http://127.0.0.1:{port}"], "the Jobs API at"),
    ]:
        exit_status, _, stderr = cli(*command)
        assert (exit_status, message in stderr) == (2, True), stderr
    assert not (tmp_path / "run.zarr").exists()


def test_slurm_script_requeues_and_resumes(tmp_path, require_program):
    require_program("root", "munged", "slurmctld", "slurmd", "sbatch")
    body = "time.sleep(0 if os.environ.get('SLURM_RESTART_COUNT') else 0.5)"
    config, store, log = cases.write_case(tmp_path, body, 60), tmp_path / "run.zarr", tmp_path / "slurm.out"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with hosts.start_slurm_host(cases.STUB_LEARNER_ENVIRONMENT | {"PATH": path}) as shell:
        script = cases.ROOT / "configs" / "slurm.sbatch"
        job_id = shell.execute("sbatch", "--parsable", f"--output={log}", script, config, store).stdout.strip()
        cases.wait_until(lambda: cases.count_finished_rows(store) and lensloop.status(store)["workers"] == 2)
        shell.execute("scancel", "--batch", "--signal=USR1", job_id)  # As Slurm does before the time limit.
        cases.wait_until(lambda: shell.execute("squeue", "-ho", "%t").stdout.strip() == "PD", interval=0.3)
        rows_before_requeue = cases.read_run_contents(store)["rows"]
        cases.wait_until(lambda: "Finished" in log.read_text())
    assert "stopped by SIGTERM" in log.read_text()
    assert 0 < len(rows_before_requeue) < 60 == lensloop.status(store)["simulations"]["done"]
    assert all(cases.read_call_seeds(tmp_path).count(int(seed)) == 1 for seed in rows_before_requeue)


def test_kuberay_manifest_matches_cli_and_ray_version():
    import ray
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    spec = yaml.safe_load((cases.ROOT / "configs" / "rayjob.yaml").read_text())["spec"]
    command, arguments, _ = app.parse_args(shlex.split(spec["entrypoint"])[1:], exit_on_error=False)
    assert (command.__name__, arguments.kwargs["resume"]) == ("run", True)
    assert spec["rayClusterSpec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": spec["rayClusterSpec"]}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert groups["simulators"]["max_workers"] == arguments.kwargs["workers"]
    assert groups["headgroup"]["resources"]["CPU"] == 0
