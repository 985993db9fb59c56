"""However the driver exits, no result is lost and no process is left running."""

import os
import random
import signal

import pytest
import xarray

import lensloop
from tests.support import cases, hosts
from tests.support.faults import trials

HANG_WITH_SUBPROCESS = """
os.chdir(os.environ["LENSLOOP_CONFIG_DIR"])
if len(open("calls.txt").read().split()) > 6:
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    open("hanging", "w").close()
    time.sleep(1000)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=lambda signal_number: signal_number.name)
def test_killed_local_run_leaves_no_process_or_file(tmp_path, cli, signal_number):
    config, store = cases.write_case(tmp_path, HANG_WITH_SUBPROCESS), tmp_path / "run.zarr"
    with hosts.make_short_directory() as scratch:
        shell = cases.Shell(cases.STUB_LEARNER_ENVIRONMENT | {"TMPDIR": str(scratch)})
        with shell.start("run", config, "--store", store, "--workers", 1, process_group=0) as driver:
            cases.wait_until(lambda: (tmp_path / "hanging").exists() and cases.count_finished_rows(store) == 6)
            assert xarray.open_zarr(store, group="simulations", consolidated=False).status.sum() == 6
            cases.wait_until(lambda: lensloop.status(store)["simulations"]["running"] == 1)
            assert lensloop.status(store)["state"] == "running"
            exit_status, _, stderr = cli("resume", store)
            assert (exit_status, f"in use by another driver (process {driver.pid}" in stderr) == (2, True)

            processes = cases.find_process_tree(scratch)
            assert {"sleep", "raylet", "gcs_server"} <= {process.name() for process in processes}
            os.killpg(driver.pid, signal_number)
            stderr = driver.communicate(timeout=30)[1]
        if signal_number == signal.SIGINT:
            bundle_line, _, stderr = stderr.partition("\n")
            assert bundle_line.startswith("lensloop: Bundled into the store") and bundle_line.endswith("simulator.py")
            assert (driver.returncode, stderr) == (
                130,
                f"lensloop: stopped by SIGINT; continue with `lensloop resume {store}`\n",
            )
        assert lensloop.status(store)["state"] == "interrupted"
        cases.wait_until(lambda: not cases.filter_alive(processes), 30)
        assert not list(scratch.glob("ll-*"))


def test_killed_and_resumed_run_equals_uninterrupted_run(tmp_path, address):
    options, rng = ["--address", address], random.Random(0)
    assert trials.run_kill_trial(cases.Shell(), tmp_path, tmp_path, options, 2, rng, 100, max_delay=0.3).kill_count == 2


def test_signal_during_full_disk_reports_it_and_run_resumes(tmp_path, require_program, address):
    require_program("root")
    config, disk = cases.write_case(tmp_path, "x = np.r_[x, rng.random(4997)]"), tmp_path / "disk"
    (tmp_path / "observed.txt").write_text("0 " * 5000)
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=2m none {disk}
        {cases.LENSLOOP} run {config} --store {disk}/run.zarr --address {address} --workers 1 2>{tmp_path}/log &
        until grep -qs "No space left on device; retrying" {tmp_path}/log || ! kill -0 $!; do sleep 0.2; done
        kill $!; wait $!; echo $?; cat {tmp_path}/log >&2
        mount -o remount,size=64m {disk}
        {cases.LENSLOOP} resume {disk}/run.zarr --address {address} --workers 1
    """
    process = cases.Shell().execute("unshare", "-m", "sh", "-c", script)
    assert process.stdout.startswith("1\nFinished at the budget, in round")
    assert "40 simulations done" in process.stdout
    assert "No space left on device. What was committed is safe; free some space" in process.stderr
    assert "No space left on device; retrying" in process.stderr
    assert "Traceback" not in process.stderr
