"""Fixtures that several test modules use. Most tests with Ray share one session-scoped cluster."""

import os
import shutil
import sys

import hypothesis
import pytest

from tests.support import cases, hosts


def pytest_configure():
    # Many clusters export it. Simulators would inherit it, and the tests of `simulator.cpus` would fail.
    os.environ.pop("OMP_NUM_THREADS", None)
    # By default Hypothesis fails an example that takes 200 ms, as any may on a busy machine.
    hypothesis.settings.register_profile(
        "untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
    )
    hypothesis.settings.load_profile("untimed")


@pytest.fixture(scope="session")
def require_program():
    """Return a function that skips a test if root or a program is missing; with LENSLOOP_TESTS_NEED_ALL it fails."""

    def is_available(name):
        if name == "root":
            return hosts.has_namespaces()
        return bool(hosts.WEED if name == "weed" else shutil.which(name))

    def require_program(*names):
        for name in names:
            if not is_available(name):
                (pytest.fail if os.environ.get("LENSLOOP_TESTS_NEED_ALL") else pytest.skip)(f"requires {name}")

    return require_program


@pytest.fixture(scope="session")
def cluster():
    """Yield the environment, head address and Jobs API URL of a loopback cluster with 4 logical CPUs and 2 GPUs."""
    with hosts.make_short_directory() as directory:
        environment, port = hosts.make_token_environment() | cases.STUB_LEARNER_ENVIRONMENT, hosts.find_free_port()
        shell = cases.Shell(environment | {"TMPDIR": str(directory)})
        with hosts.start_ray_node(shell, "--port", 0, "--jobs-port", port, "--cpus", 4, "--gpus", 2) as (_, address):
            yield environment, address, f"http://127.0.0.1:{port}"


@pytest.fixture
def stub_learner(monkeypatch):
    """Make the subprocesses of this test import the stub learner."""
    monkeypatch.setenv("PYTHONPATH", cases.STUB_LEARNER_ENVIRONMENT["PYTHONPATH"])


@pytest.fixture
def address(cluster, monkeypatch):
    """Return the shared cluster's head address, and export its token and the stub learner's PYTHONPATH."""
    for name, value in cluster[0].items():
        monkeypatch.setenv(name, value)
    return cluster[1]


@pytest.fixture
def shell():
    return cases.Shell()


@pytest.fixture(scope="module")
def s3(require_program):
    """Yield a host with an S3 server. It lives for one module, since SeaweedFS uses CPU even without a client."""
    require_program("root", "weed")
    with hosts.start_s3_host(cases.STUB_LEARNER_ENVIRONMENT) as shell:
        yield shell


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the CLI in this process, and returns (exit status, stdout, stderr)."""
    from lensloop.orchestrator import cli

    def raise_exit(code):
        raise SystemExit(code)

    def run_cli(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["lensloop", *map(str, arguments)])
            patch.setattr(os, "_exit", raise_exit)
            patch.setattr(cli.logging.getLogger("lensloop"), "handlers", [])
            patch.setattr(cli.logging.getLogger("lensloop"), "propagate", True)
            try:
                cli.main()
                code = 0
            except SystemExit as system_exit:
                code = system_exit.code
        return code, *capsys.readouterr()

    return run_cli
