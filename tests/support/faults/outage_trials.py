"""Runs under storage faults and with a dying learner, and the live page of a run on another host. All require root."""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support import cases, hosts

KILL_LOG_VARIABLE = "STUB_LEARNER_KILL_LOG"


@dataclass
class OutageTrialResult:
    row_count: int
    learner_kill_count: int
    fault_counts: Counter
    stderr: str


@contextlib.contextmanager
def start_faulty_proxy(s3_host, log_path, address="127.0.0.1", fault_fraction=0.05, delay_seconds=15):
    """Yield the environment in which S3 requests pass through a proxy on `address`, which logs to `log_path`."""
    command = [sys.executable, Path(__file__).with_name("faulty_proxy.py"), address, fault_fraction, delay_seconds]
    with log_path.open("a") as log, cases.kill_on_exit(s3_host.spawn(*command, stdout=log, stderr=None)):
        port = cases.wait_until(lambda: log_path.read_text().split())[0]
        yield s3_host.environment | {"AWS_ENDPOINT_URL": f"http://{address}:{port}"}


def run_s3_trial(s3_host, directory, budget, worker_count=2, simulation_seconds=0.3, delay_seconds=15):
    """Run on S3 with 5% of the requests faulty, and with the learner killed once in each round."""
    log_path, store = directory / "proxy.log", f"s3://runs/{directory.name}"
    config = cases.write_case(directory, f"time.sleep({simulation_seconds})", budget)
    with start_faulty_proxy(s3_host, log_path, delay_seconds=delay_seconds) as environment:
        shell = cases.Shell(environment | {KILL_LOG_VARIABLE: str(directory / "kills.log")}, s3_host.prefix)
        stderr = shell("run", config, "--store", store, "--workers", worker_count, timeout=1800).stderr
    kill_count = _verify_run(s3_host, store, directory, budget)
    return OutageTrialResult(budget, kill_count, Counter(log_path.read_text().split()[1:]), stderr)


def run_full_disk_trial(directory, budget, outage_seconds, worker_count=2):
    """Fill the store's disk while simulations run, some of which finish meanwhile. Kill the learner in each round."""
    disk, calls = directory / "disk", directory / "calls.txt"
    body = (
        f"time.sleep(rng.uniform(0.2, 1.2) * {outage_seconds} if os.path.exists({str(directory / 'slow')!r}) else 0.3)"
    )
    config = cases.write_case(directory, body, budget)
    disk.mkdir()
    environment = cases.STUB_LEARNER_ENVIRONMENT | {KILL_LOG_VARIABLE: str(directory / "kills.log")}
    with hosts.start_host(environment) as host:
        host.execute("mount", "-t", "tmpfs", "-o", "size=16m", "none", disk)
        with host.start("run", config, "--store", disk / "run.zarr", "--workers", worker_count) as driver:
            cases.wait_until(lambda: len(cases.read_call_seeds(directory)) >= 2 * worker_count)
            (directory / "slow").touch()
            slow_call_count = len(calls.read_text().split()) + worker_count
            cases.wait_until(lambda: len(cases.read_call_seeds(directory)) >= slow_call_count)
            # The driver's own writes free blocks, so the filler keeps taking them.
            fill_script = f"while :; do cat /dev/zero >> {disk}/filler; sleep 0.5; done"
            with cases.kill_on_exit(host.spawn("sh", "-c", fill_script, **hosts.DISCARD_OUTPUT)):
                (directory / "slow").unlink()
                time.sleep(outage_seconds)
            host.execute("rm", disk / "filler")
            stderr = driver.communicate(timeout=1800)[1]
        assert driver.returncode == 0, stderr
        return OutageTrialResult(budget, _verify_run(host, disk / "run.zarr", directory, budget), Counter(), stderr)


def _verify_run(shell, store, directory, budget):
    """Assert that each row was simulated once and holds its own result. Return how often the learner was killed."""
    contents = shell.read_contents(store)
    assert sorted(cases.read_call_seeds(directory)) == sorted(map(int, contents["rows"]))
    assert len(contents["rows"]) == budget and contents["posteriors"][-1]
    for seed, (_, (a, b), summary) in contents["rows"].items():
        assert summary == [([a, b, a + b] + 0.1 * np.random.default_rng(int(seed)).standard_normal(3)).tolist()]
    kill_count = len((directory / "kills.log").read_text().split())
    assert kill_count == len(contents["rounds"]) - 1
    return kill_count


_PAGE_CLIENT = """
import sys
from playwright.sync_api import expect
from tests.support.browser import launch_chromium, locate_card
with launch_chromium() as browser:
    page = browser.new_page()
    page.goto(sys.argv[1], timeout=300_000)
    for line in sys.stdin:
        state, _, count = line.strip().partition(",")
        expect(locate_card(page, "status")).to_contain_text(count, timeout=300_000)
        expect(page.locator("#state")).to_have_text(state, timeout=300_000)
        print("shown", flush=True)
"""
_GATED_SIMULATOR = """
with open({directory!r} + "/counter", "a") as counter:
    counter.write("."), counter.flush()
    call_number = counter.tell()
while call_number > os.path.getsize({directory!r} + "/allowed"):
    time.sleep(0.05)
"""


def run_remote_page_trial(s3_host, directory, call_counts, budget=40, fault_fraction=0.0):
    """Follow a run on S3 in Chromium, from other network and PID namespaces; then kill its driver.

    The simulator pauses after each of `call_counts` calls. Return the seconds until the page showed each pause but the
    first, and the seconds until it showed the driver's death.
    """
    config = cases.write_case(directory, _GATED_SIMULATOR.format(directory=str(directory)), budget)
    store, address = f"s3://runs/{directory.name}", "10.213.1.1"
    (directory / "allowed").write_text("." * call_counts[0])
    with contextlib.ExitStack() as stack:
        page_host = stack.enter_context(hosts.start_host({"PYTHONPATH": str(cases.ROOT)}))
        s3_host.connect_to_host(address, page_host, "10.213.1.2")
        environment = stack.enter_context(start_faulty_proxy(s3_host, directory / "proxy.log", address, fault_fraction))
        driver = stack.enter_context(s3_host.start("run", config, "--store", store, "--workers", 1))
        cases.wait_until(lambda: cases.read_call_seeds(directory) or driver.poll() is not None)
        # In a PID namespace of its own, the monitor can judge the driver by its heartbeat alone.
        monitor_shell = cases.Shell(environment, [*page_host.prefix, "unshare", "-pf", "--mount-proc", "--kill-child"])
        url = stack.enter_context(monitor_shell.start("monitor", store, "--web")).stdout.readline().strip()
        client = stack.enter_context(page_host.spawn(sys.executable, "-c", _PAGE_CLIENT, url, stdin=subprocess.PIPE))

        def wait_until_shown(state, call_count):
            start_time = time.monotonic()
            print(f"{state},{call_count} of {budget}", file=client.stdin, flush=True)
            assert client.stdout.readline() == "shown\n", client.stderr.read()
            return time.monotonic() - start_time

        delays = []
        for call_count in call_counts:
            os.truncate(directory / "allowed", call_count)
            delays.append(wait_until_shown("Running", call_count))
        driver.kill()
        death_delay = wait_until_shown("Interrupted", call_counts[-1])
        client.communicate(timeout=60)
    return delays[1:], death_delay
