"""Fixtures of the view tests: stores, a browser and a terminal."""

import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium
from tests.support.cases import LENSLOOP, wait_until
from tests.support.hosts import make_short_directory
from tests.support.store_builder import MARKUP_MESSAGE, MARKUP_NAMES, TEN_PARAMETERS, StoreBuilder


def _build_store(factory, name, sizes, get_message, **options):
    with StoreBuilder(factory.mktemp("stores") / name, budget=sum(sizes), **options) as builder:
        builder.run_batches(sizes, get_message=get_message).add_round(0)
    return builder.path


@pytest.fixture(scope="session")
def two_parameter_store(tmp_path_factory):
    """A finished run in Ωm and σ8, of which 20 simulations failed."""
    return _build_store(
        tmp_path_factory, "two.zarr", [40, 60, 100], lambda row: f"no root at step {row}" * (row % 10 == 3)
    )


@pytest.fixture(scope="session")
def ten_parameter_store(tmp_path_factory):
    return _build_store(
        tmp_path_factory, "ten.zarr", [40, 40], lambda row: "abcdefgh"[row % 8] * (row < 16), names=TEN_PARAMETERS
    )


@pytest.fixture(scope="session")
def markup_store(tmp_path_factory):
    """Its names and messages are markup in every output format, and its values are about 1e-9."""
    return _build_store(
        tmp_path_factory, "<i>odd", [40], lambda row: MARKUP_MESSAGE * (row == 5), names=MARKUP_NAMES, scale=1e-9
    )


@pytest.fixture(scope="module")
def browser(require_program):
    require_program("chromium")
    expect.set_options(timeout=180_000)
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def page(browser):
    """A browser tab. Teardown asserts that it had no error and made no request outside its base_url URL."""
    tab, errors, requests = browser.new_page(viewport={"width": 1300, "height": 800}), [], []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", errors.append)
    tab.on("console", lambda line: errors.append(line.text) if "Content Security" in line.text else None)
    tab.on("request", lambda request: requests.append(request.url))
    yield tab
    base_url = tab.url.partition("?")[0]
    tab.close()
    assert not errors
    assert all(address.startswith((base_url, "blob:", "data:")) for address in requests)


class Terminal:
    """`lensloop monitor` in a private tmux server, 80 × 24."""

    def __init__(self, socket):
        self._socket = socket

    def run_tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        # Pytest's readline exports COLUMNS and LINES. Inheriting them would fix the monitor's size.
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        return subprocess.run(command, capture_output=True, text=True, env=environment).stdout

    def start_monitor(self, store):
        script = 'echo before; "$0" monitor "$1"; echo "status $?"; stty -a | grep -o ".echo "; exec cat'
        self.run_tmux("new-session", "-d", "-x", 80, "-y", 24, "sh", "-c", script, LENSLOOP, store)

    def wait_for_text(self, *texts):
        def capture_matching_screen():
            content = self.run_tmux("capture-pane", "-p")
            return content if all(text in content for text in texts) else None

        return wait_until(capture_matching_screen, interval=0.1)


@pytest.fixture
def terminal(require_program):
    require_program("tmux")
    with make_short_directory() as directory:
        yield (instance := Terminal(directory / "tmux"))
        instance.run_tmux("kill-server")
