"""The page in Chromium: live during a real run, and as a report."""

import re
import textwrap

from playwright.sync_api import expect

import lensloop
from tests.support.browser import locate_card, wait_until_drawn
from tests.support.cases import Shell, count_finished_rows, filter_alive, find_process_tree, wait_until
from tests.support.hosts import make_short_directory
from tests.support.store_builder import MARKUP_NAMES

CONFIG = """
seed = 1
parameters = { omega_m = { uniform = [0.1, 0.8] }, sigma_8 = { uniform = [0.4, 1.2] } }
simulator = { python = "simulator.py:simulate", cpus = 0.5 }
observation = { vector = "observed.txt" }
budget = { simulations = 48, lag = 0 }
learner = { compressors = ["score"], members = ["mixture", "mixture", "mixture", "mixture"] }
"""
SIMULATOR = """
    import os, pathlib, time
    import numpy as np

    def simulate(params, seed):
        # Each call blocks until the test allows it, so that the test controls the run's progress.
        # It checks the size of "allowed", since a change to a file that a simulator reads stops the run.
        with open({directory!r} + "/counter", "a") as counter:
            counter.write("."), counter.flush()
            call_number = counter.tell()
        while call_number > pathlib.Path({directory!r}, "allowed").stat().st_size:
            time.sleep(0.05)
        if call_number == 7:
            raise RuntimeError("<b>halofit</b> diverged")
        return np.random.default_rng(seed).normal([params["omega_m"], params["s_8"], params["sigma_8"]], 0.03)
"""


def read_layer_paths(page, name):
    """Return the geometry of each path that is drawn in the card `name` of `page`."""
    paths = locate_card(wait_until_drawn(page), name).locator(".layers path")
    return paths.evaluate_all("paths => paths.map((path) => path.getAttribute('d'))")


def test_terminal_and_web_monitors_follow_live_run(tmp_path, page, terminal):
    def allow_calls(count):
        with (tmp_path / "allowed").open("a") as file:
            file.write("." * count)

    (tmp_path / "run.toml").write_text(CONFIG)
    (tmp_path / "simulator.py").write_text(textwrap.dedent(SIMULATOR.format(directory=str(tmp_path))))
    (tmp_path / "observed.txt").write_text("0.3 0.8 0.8")
    allow_calls(10)
    store, state = tmp_path / "run.zarr", page.locator("#state")
    with make_short_directory() as directory:
        shell = Shell({"TMPDIR": str(directory)})
        with shell.start("run", tmp_path / "run.toml", "--store", store, "--workers", 2) as driver:
            wait_until(lambda: count_finished_rows(store) or driver.poll() is not None, 300)
            assert driver.poll() is None, driver.stderr.read()
            with Shell().start("monitor", store, "--web") as server:
                terminal.start_monitor(store)
                page.goto(server.stdout.readline())
                terminal.wait_for_text(
                    "Running", "10 of 48", "2 of 2 workers busy", "1 failed: RuntimeError: <b>halofit"
                )
                expect(state).to_have_text("Running")
                expect(locate_card(page, "acquisition")).to_contain_text(
                    re.compile(r"9 finished\s+1 failed\s+\d+ prop")
                )
                expect(locate_card(page, "acquisition")).to_contain_text("2 running")
                expect(locate_card(page, "no_posterior")).to_be_visible()
                page.locator(".failures summary").click()

                allow_calls(26)
                expect(locate_card(page, "posterior")).to_contain_text(re.compile("(member|mixture) 4"))
                terminal.wait_for_text("36 of 48", "s_8", "Error", "⣿")
                expect(locate_card(page, "status")).to_contain_text("36 of 48")
                expect(page.locator(".failures td", has_text="<b>halofit</b> diverged")).to_be_visible()
                for name in ("convergence", "coverage", "ranks", "prediction", "weights", "timeline"):
                    expect(locate_card(page, name).locator(".layers path").first).to_be_attached()
                page.select_option("#y", "s_8")
                expect(locate_card(page, "posterior").locator(".y-title")).to_contain_text("S")
                page.locator("#round").fill("0")
                expect(locate_card(page, "no_posterior")).to_be_visible()

                driver.kill()
                expect(state).to_have_text("Interrupted")
                terminal.wait_for_text("Interrupted", "lensloop resume")
                expect(locate_card(page, "round")).to_contain_text("Round 0")
                server.kill()
                expect(page.locator("#error")).to_contain_text("does not respond")
        wait_until(
            lambda: (
                not filter_alive(find_process_tree(directory))
                or [process.kill() for process in filter_alive(find_process_tree(directory))]
            )
        )


def test_report_replays_rounds_offline(two_parameter_store, tmp_path, page):
    lensloop.report(two_parameter_store, tmp_path / "report.html")
    page.context.set_offline(True)
    page.goto((tmp_path / "report.html").as_uri())
    final_paths = read_layer_paths(page, "posterior")
    page.locator("#round").fill("1")
    expect(locate_card(page, "round")).to_contain_text("Round 1 of 3, from 40 simulations")
    assert read_layer_paths(page, "posterior") != final_paths
    expect(locate_card(page, "acquisition")).to_contain_text(re.compile(r"36 finished\s+4 failed\s+60 proposed"))
    page.click("#play")
    expect(locate_card(page, "round")).to_contain_text("Round 3")
    expect(page.locator("#play")).to_have_text("Replay")
    assert read_layer_paths(page, "posterior") == final_paths
    page.select_option("#x", "s_8")
    expect(page.locator("#round")).to_be_disabled()
    assert read_layer_paths(page, "posterior") != final_paths

    area = locate_card(page, "posterior").locator(".layers .area").first
    expect(area).to_have_css("fill", "rgb(31, 111, 196)")
    page.emulate_media(color_scheme="dark")
    expect(area).to_have_css("fill", "rgb(90, 169, 245)")
    page.set_viewport_size({"width": 380, "height": 700})
    expect(page.locator(".drawing > svg").first).to_have_attribute("width", re.compile(r"^3\d\d$"))
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_page_escapes_names_and_messages(markup_store, tmp_path, page):
    lensloop.report(markup_store, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    plot = locate_card(wait_until_drawn(page), "posterior")
    assert [plot.locator(f".{axis}-title").text_content() for axis in "xy"] == [*MARKUP_NAMES[:2]]
    assert page.locator("h1").text_content() == "<i>odd"
    assert page.locator(".constraints tbody th").all_text_contents() == [*MARKUP_NAMES]
    assert "</script><script>hit=1</script>" in page.locator(".failures summary").text_content()
    assert "<a href='x'>link</a>" in locate_card(page, "acquisition").locator(".cross title").text_content()
    assert page.locator("img, a").count() == 0
    assert page.evaluate("window.hit") is None
