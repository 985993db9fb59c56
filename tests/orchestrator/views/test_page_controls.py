"""The page's menus, zoom and layout in Chromium, on a run in progress with a narrow posterior."""

import dataclasses
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import lensloop
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.web import server
from lensloop.storage.reader import Store
from tests.support.browser import locate_card, wait_until_drawn
from tests.support.store_builder import StoreBuilder


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """A report of four parameters, written in mid-run. Five simulations failed far from the posterior."""
    directory = tmp_path_factory.mktemp("controls")
    with StoreBuilder(directory / "run.zarr", "abcd") as builder:
        builder.centre, builder.std = np.array([0.5, 0.3, -0.2, -0.6]), np.array([0.004, 0.004, 0.02, 0.02])
        builder.run_batches([40], get_message=lambda row: "diverged" * (row < 5)).run_batches([40])
        lensloop.report(builder.path, directory / "report.html")
    return (directory / "report.html").as_uri()


def read_tick_range(page, name, axis):
    ticks = locate_card(wait_until_drawn(page), name).locator(f".{axis}-tick").all_text_contents()
    return [float(ticks[index].replace("−", "-")) for index in (0, -1)]


def select_pair(page, x, y):
    page.select_option("#x", x)
    wait_until_drawn(page).select_option("#y", y)
    expect(locate_card(wait_until_drawn(page), "posterior").locator(".y-title")).to_have_text(y)


def test_map_counts_distant_failures_and_zooms_out_to_them(report_url, page):
    def count_visible_failures():
        frame = card.locator(".frame").bounding_box()
        boxes = [marker.bounding_box() for marker in card.locator(".layers .cross path").all()]
        return sum(
            0 < b["x"] - frame["x"] + 4 < frame["width"] and 0 < b["y"] - frame["y"] + 4 < frame["height"]
            for b in boxes
        )

    page.goto(report_url)
    card = locate_card(wait_until_drawn(page), "acquisition")
    expect(card).to_contain_text("Outside the default view: 5 failed")
    assert count_visible_failures() == 0
    card.get_by_text("Whole prior").click()
    assert count_visible_failures() == 5


@pytest.mark.parametrize("pair", ["dc", "ba"])
def test_report_draws_pair_in_selected_order(report_url, page, pair):
    page.goto(report_url)
    select_pair(page, *pair)
    assert page.input_value("#x") + page.input_value("#y") == pair
    for axis, name in zip("xy", pair, strict=True):
        centre = {"a": 0.5, "b": 0.3, "c": -0.2, "d": -0.6}[name]
        # The axis spans the posterior and the mock's truth, which is 0.
        assert max(read_tick_range(page, "posterior", axis), key=abs) == pytest.approx(centre, abs=0.06)


def test_double_click_restores_limits_of_current_pair(report_url, page):
    page.goto(report_url)
    select_pair(page, "c", "d")
    limits, box = (
        read_tick_range(page, "posterior", "x"),
        locate_card(page, "posterior").locator(".frame").bounding_box(),
    )
    page.mouse.move(box["x"] + 50, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 150, box["y"] + 150)
    page.mouse.up()
    assert np.ptp(read_tick_range(page, "posterior", "x")) < np.ptp(limits) / 2
    page.mouse.dblclick(box["x"] + 100, box["y"] + 100)
    assert read_tick_range(page, "posterior", "x") == limits


def test_report_of_running_store_gives_snapshot_time_and_verdict(report_url, page):
    page.goto(report_url)
    header = page.locator("header").inner_text()
    assert re.search(r"as of \d+ \w+ \d{4}, \d\d:\d\d", header) and "expected to end by" in header
    assert "left" not in header
    assert "NOT publishable" in header and "wait for the final fit" in header


def test_corner_plot_and_table_are_legible_at_390_pixels(report_url, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(report_url)
    assert wait_until_drawn(page).evaluate("document.documentElement.scrollWidth") == 390
    for figure in ("#compact-corner", "#corner"):
        # The smallest labels are 9 points, which is 12 pixels at a scale of 1.
        scale = page.locator(f"{figure} svg").evaluate("svg => svg.clientWidth / svg.width.baseVal.value")
        assert 12 * scale > 10
    assert page.locator("#compact-corner").evaluate("figure => figure.scrollWidth <= figure.clientWidth")
    expect(page.locator(".constraints td").first).to_have_css("font-size", "14px")


def test_live_page_keeps_selection_across_new_configs(tmp_path, page, monkeypatch):
    monkeypatch.setattr(server, "POLL_SECONDS", 0)
    with StoreBuilder(tmp_path / "run.zarr") as builder:
        builder.run_batches([40, 40, 40])
        with server.serve_page(RunViewModel(Store(builder.path))) as url:
            page.goto(url)
            wait_until_drawn(page).select_option("#y", "s_8")
            wait_until_drawn(page).locator("#round").fill("1")
            expect(locate_card(page, "round")).to_contain_text("Round 1 of 2")
            with page.expect_navigation():
                builder.writer.add_config(*encode_config_record(builder.inputs.with_budget(300)))
            expect(locate_card(wait_until_drawn(page), "status")).to_contain_text("120 of 300")
            assert "Round 1 of 2" in locate_card(page, "round").inner_text()
            assert page.input_value("#y") == "s_8"

            changed = dataclasses.replace(builder.inputs, observed=2 * builder.inputs.observed)
            builder.writer.add_config(*encode_config_record(changed))
            expect(locate_card(page, "no_posterior")).to_contain_text("fitted for another observation")
            wait_until_drawn(page).locator("#round").fill("2")
            expect(locate_card(page, "round")).to_contain_text("Round 2 of 2")
            expect(locate_card(page, "no_posterior")).to_contain_text("fitted for another observation")
