"""The monitor's screen, and its log lines."""

import re
import shutil

import pytest

from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.terminal.screen import render_screen
from lensloop.storage.reader import Store
from tests.support.cases import wait_until
from tests.support.store_builder import StoreBuilder


def render_text(store, width=80, height=24):
    lines = render_screen(RunViewModel(Store(store)), width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)
    return "\n".join(line.plain for line in lines)


@pytest.mark.parametrize("size", [(200, 60), (80, 24), (60, 16), (20, 5), (1, 1)])
def test_screen_fits_any_terminal_size(two_parameter_store, ten_parameter_store, markup_store, size):
    assert all(render_text(store, *size) for store in (two_parameter_store, ten_parameter_store, markup_store))


def test_screen_shows_finished_run(two_parameter_store, ten_parameter_store):
    screen = render_text(two_parameter_store)
    for expected in ("Finished", "200 of 200", "20 failed: no root at step 193", "converged", "Coverage passed", "⣿"):
        assert expected in screen
    assert re.search(r"s_8 +0\.80\d ± 0\.02\d", screen)
    assert all(name in render_text(ten_parameter_store) for name in ("omega_m", "s_8", "feedback", "other messages"))


def test_screen_shows_starting_running_and_failed_states(tmp_path):
    builder = StoreBuilder(tmp_path / "store", ["a"])
    assert "starting" in render_text(builder.path)
    builder.add_round(40)
    builder.finish_rows(10)
    builder.mark_running(3)
    wait_until(lambda: "3 of 4 workers busy" in render_text(builder.path))
    assert "None yet" in render_text(builder.path)
    builder.finish_rows()
    builder.add_round(40)
    assert "more simulations" in render_text(builder.path)
    builder.writer.close("failed", "the disk is full\nTraceback")
    assert re.search(r"Failed.*the disk is full\n.*lensloop resume", render_text(builder.path), re.DOTALL)


def test_corrupt_round_array_affects_only_plot(two_parameter_store, tmp_path):
    store = shutil.copytree(two_parameter_store, tmp_path / "copy")
    (store / "rounds/3/grid_mass/c/0/0/0").write_bytes(b"rot")
    assert all(expected in render_text(store, 200, 30) for expected in ("200 of 200", "damaged"))


def test_redirected_output_is_plain_log_lines(two_parameter_store, markup_store, cli):
    code, out, _ = cli("monitor", two_parameter_store)
    assert code == 0
    assert re.findall(r"^\S+ \S+ (Round \d|20 failed|Finished)", out, re.MULTILINE) == [
        *("Round 1", "Round 2", "Round 3", "20 failed", "Finished")
    ]
    out = cli("monitor", markup_store)[1]
    assert r"\x1b[2J [/red]" in out
    assert all(line.isprintable() for line in out.splitlines())


def test_terminal_escapes_text_and_restores_tty_state(markup_store, terminal):
    terminal.start_monitor(markup_store)
    terminal.wait_for_text("Finished", "[bold]θ/é", "</script>")
    terminal.run_tmux("resize-window", "-x", 150, "-y", 30)
    terminal.wait_for_text("Finished", r"\x1b]0;title\x07\x1b[2J [/red]")
    terminal.run_tmux("send-keys", "q")
    assert "Finished" not in terminal.wait_for_text("before", "status 0", " echo")
