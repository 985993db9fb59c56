"""Fault-injection trials, which the tests run at a small size and the benchmarks at a large one."""

import json
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import cases, hosts


@dataclass
class KillTrialResult:
    kill_count: int
    row_count: int
    repeated_call_count: int
    rows_at_kills: list


def run_kill_trial(
    shell, directory, store_root, options, kill_count, rng, budget=150, simulation_seconds=0.03, max_delay=1.0
):
    """Kill a run at random moments, resume it, and compare it with an uninterrupted one.

    One kill in four occurs while the driver starts. The others wait for a random number of calls, so that a slow
    machine makes progress too, and then for up to `max_delay` seconds.
    """
    config = cases.write_case(directory / "interrupted", f"time.sleep({simulation_seconds})", budget)
    store, known_rows, call_counts_at_commit, rows_at_kills = f"{store_root}/interrupted.zarr", {}, {}, []
    command = ["run", config, "--store", store, "--resume", *options]
    while len(rows_at_kills) < kill_count:
        call_threshold = len(cases.read_call_seeds(config.parent)) + rng.randrange(max(budget // (2 * kill_count), 1))
        with shell.start(*command, "--workers", 2, stdout=subprocess.DEVNULL) as driver:
            if rows_at_kills and rng.random() < 0.25:
                time.sleep(rng.uniform(0.5, 3))
            else:
                cases.wait_until(
                    lambda: len(cases.read_call_seeds(config.parent)) > call_threshold or driver.poll() is not None  # noqa: B023
                )
                time.sleep(rng.uniform(0, max_delay))
            assert driver.poll() in (None, 0), driver.stderr.read()
            if driver.poll() == 0:
                break
        rows, counts = shell.read_contents(store)["rows"], Counter(cases.read_call_seeds(config.parent))
        assert rows.items() >= known_rows.items(), "a finished simulation was lost or changed"
        call_counts_at_commit |= {int(seed): counts[int(seed)] for seed in rows.keys() - known_rows.keys()}
        known_rows = rows
        rows_at_kills.append(len(rows))
    shell(*command, "--workers", 3)  # The stored schedule applies, whatever --workers is.
    counts = Counter(cases.read_call_seeds(config.parent))
    assert all(counts[seed] == count for seed, count in call_counts_at_commit.items()), (
        "a finished simulation ran again"
    )

    reference_store = f"{store_root}/uninterrupted.zarr"
    shell(
        "run",
        cases.write_case(directory / "uninterrupted", "", budget),
        "--store",
        reference_store,
        "--workers",
        2,
        *options,
    )
    final_contents = shell.read_contents(store)
    assert final_contents == shell.read_contents(reference_store)
    assert final_contents["rows"].items() >= known_rows.items() and len(final_contents["rows"]) == budget
    return KillTrialResult(len(rows_at_kills), budget, counts.total() - budget, rows_at_kills)


WRITER_COMMAND = (sys.executable, cases.ROOT / "tests/support/faults/writer_process.py")


def count_verified_rows(shell, location):
    """Return the number of rows that the writer process finished, after checking the content of each."""
    rows = shell.read_contents(location)["rows"]
    for row, theta, summary in rows.values():
        assert (theta, summary) == ([row], [[row] * 3] * (1 + row // 40))
    return len(rows)


def run_writer_kill_trial(shell, location, kill_count, rng):
    """Repeatedly kill a process that only commits, so each kill interrupts a write. Return the final row count."""
    committed_count = 0
    for _ in range(kill_count):
        with cases.kill_on_exit(shell.spawn(*WRITER_COMMAND, location, 10_000)) as writer_process:
            assert int(writer_process.stdout.readline()) >= committed_count, "a committed row was lost"
            # Two commits precede each kill, so that a slow machine makes progress too.
            first_lines = writer_process.stdout.readline() + writer_process.stdout.readline()
            time.sleep(rng.uniform(0, 0.4))
            writer_process.kill()
            committed_count = int((first_lines + writer_process.stdout.read()).split()[-1])
    rows = count_verified_rows(shell, location)
    assert rows >= committed_count > 0
    return rows


CONFIGURABLE_DELAY = """
from helper import DELAY_FILE
time.sleep(os.path.getsize(DELAY_FILE) / 10)
"""
"""The delay is a file's size in tenths of a second, since changing content that the simulator reads stops a run."""


def run_two_node_trial(directory, environment, budget=64, trace_prefix=None):
    """Submit to two hosts that share no files with the user; kill a node, then the driver; resume.

    Return the contents of the interrupted run and of an uninterrupted one, and the hosts' addresses.
    """
    environment = environment | hosts.make_token_environment()
    jobs_address, addresses = "http://10.213.0.1:8265", ["10.213.0.1", "10.213.0.2"]
    config, store = (
        cases.write_case(directory / "project", CONFIGURABLE_DELAY, budget),
        directory / "stores" / "interrupted.zarr",
    )
    cases.replace_text(config.with_name("simulator.py"), str(config.with_name("calls.txt")), "/dev/null")
    store.parent.mkdir()

    def read_heartbeat():
        return json.loads((store / "driver" / "heartbeat.json").read_text()) if store.exists() else {}

    def list_workers():
        return {*cases.Store(store).column("worker")} - {""}

    with hosts.start_host(environment) as head_host, hosts.start_host(environment) as worker_host:
        # Simulations are slow while a node joins, so that it finds work however long that takes.
        delay_file = Path(head_host.environment["TMPDIR"], "pause")
        delay_file.write_text("." * 20)
        config.with_name("helper.py").write_text(f"DELAY_FILE = {str(delay_file)!r}")
        head_host.connect_to_host(addresses[0], worker_host, addresses[1])
        head_host.mask_directory(config.parent)
        worker_host.mask_directory(directory)
        user_shell = cases.Shell(environment, ["nsenter", "-t", str(worker_host.pid), "-n"])
        traced_shell = cases.Shell(head_host.environment, [*head_host.prefix, *(trace_prefix or ())])
        with hosts.start_ray_node(traced_shell, "--host", addresses[0], "--cpus", 1) as (_, address):
            user_shell("submit", config, "--store", store, "--address", jobs_address)
            cases.wait_until(lambda: read_heartbeat().get("running"))
            # The pool grows when a node joins, and shrinks when it dies.
            with hosts.start_ray_node(worker_host, "--join", address, "--cpus", 1):
                cases.wait_until(
                    lambda: len(read_heartbeat().get("running", ())) == 2 == len(list_workers()), interval=0.3
                )
                for process in cases.find_process_tree(worker_host.environment["TMPDIR"]):
                    if process.pid != worker_host.pid and "raylet" in _get_process_name(process):
                        process.send_signal(signal.SIGKILL)
            delay_file.write_text("." * 2)
            cases.wait_until(
                lambda: read_heartbeat()["workers"] == 1 and len(cases.Store(store).manifest.rounds) > 1, 600
            )
            psutil.Process(read_heartbeat()["pid"]).kill()
            assert cases.count_finished_rows(store) < budget
            delay_file.write_text("")
            cases.wait_until(
                lambda: "failed" in user_shell("logs", store, "--address", jobs_address).stdout, interval=0.5
            )
            # Ray may still list the killed node, and a resume with twice the workers plans other batches.
            user_shell("resume", store, "--address", jobs_address, "--workers", 1)
            cases.wait_until(lambda: read_heartbeat()["state"] == "finished", 600)

            user_shell(
                "submit",
                config,
                "--store",
                store.with_name("uninterrupted.zarr"),
                "--address",
                jobs_address,
                "--workers",
                1,
            )
            cases.wait_until(lambda: _read_state(store.with_name("uninterrupted.zarr")) == "finished", 600)
            rejected = cases.Shell(hosts.make_token_environment(), user_shell.prefix)(
                "logs", store, "--address", jobs_address, code=2
            )
            assert "RAY_AUTH_TOKEN" in rejected.stderr
    return cases.read_run_contents(store), cases.read_run_contents(store.with_name("uninterrupted.zarr")), addresses


def _get_process_name(process):
    try:
        return process.name()
    except psutil.Error:
        return ""


def _read_state(store):
    return cases.Store(store).state() if store.exists() else None


def build_strace_prefix(path):
    """Return a command prefix that records each address that a command and its descendants connect, send or bind to."""
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    return ["strace", "-DfqqI1", "--seccomp-bpf", "-s0", "-e", calls, "-e", "signal=none", "-o", str(path)]


def read_traced_addresses(path, calls=r"\w+"):
    """Return the IP addresses in a trace, and "DNS" if any name was looked up."""
    lines = re.findall(rf"^\d+ +(?:{calls})\(.*", path.read_text(), re.MULTILINE)
    addresses = {
        match.removeprefix("::ffff:") for line in lines for match in re.findall(r'inet_\w+\([^"]*"([^"]+)', line)
    }
    return addresses | ({"DNS"} if any("htons(53)" in line for line in lines) else set())
