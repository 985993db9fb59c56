"""The views of a verdict, and of fits that have no network or no coverage test."""

import html
import re

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.views.figures import collect_charts
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.model.table import format_latex_table
from lensloop.orchestrator.views.terminal.screen import render_screen
from lensloop.orchestrator.views.web.fragments import build_sections
from lensloop.storage.reader import Store
from tests.orchestrator.state.test_blinding import override_config
from tests.support.store_builder import StoreBuilder

CHECK = {
    "coverage": {"passed": True, "p_value": 1.0, "tests": {}},
    "seeds": 1,
    "matched": {"simulations": 38, "correlation": 0.9},
    "outside_mass": 0.2,
    "outliers": [3, 7],
    "converged": False,
}


def build_fixed_seed_store(path, *, blind=False):
    """Return the view of a finished run whose simulations share one seed, and whose members have no network."""
    with StoreBuilder(path, budget=40) as builder:
        builder.writer.add_config(*encode_config_record(override_config(builder.inputs, blind=blind)))
        arrays, attrs = builder.run_batches([40])._make_fit_record(40, final=False)
        arrays["losses"] = (arrays["losses"][0], arrays["losses"][1][:, :1])
        arrays["ranks"] = (arrays["ranks"][0], arrays["ranks"][1][:0])
        arrays["coverage"][1][1:] = np.nan
        attrs |= {"check": attrs["check"] | CHECK, "members": [member | {"size": 0} for member in attrs["members"]]}
        builder.writer.add_round(arrays, attrs, 40, np.empty((0, 2)), np.empty(0, int), finished="budget")
    return RunViewModel(Store(path))


def extract_section_text(view, name):
    fragments = build_sections(view, view.latest_round, view.resolve_pair(None))[name]
    markup = re.sub("</?code>", "`", " ".join(fragment.html for fragment in fragments))
    return html.unescape(re.sub("<.*?>", "", markup, flags=re.DOTALL))


@pytest.mark.parametrize("blind", [False, True])
def test_every_view_gives_same_reasons_and_notes(tmp_path, cli, blind):
    view = build_fixed_seed_store(tmp_path / "run.zarr", blind=blind)
    reasons = lensloop.check(view.location)["reasons"]
    assert len(reasons) == 2
    outputs = [
        " ".join(line.plain for line in render_screen(view, 100, 30)),
        cli("monitor", view.location)[1],
        cli("status", view.location)[1],
        extract_section_text(view, "status") + extract_section_text(view, "verdicts"),
        *([] if blind else [format_latex_table(view, view.latest_round)]),
    ]
    for output in outputs:
        notes = ["Outliers: 2 left out, in rows 3, 7", "Seeds: 38 simulations share", "Design: 20.0%", "not tested"]
        assert all(expected in output for expected in ("NOT publishable", *reasons, *notes))
        assert "disagree" not in output.lower()


def test_small_terminal_refers_to_status_for_remaining_reasons(tmp_path):
    lines = render_screen(build_fixed_seed_store(tmp_path / "run.zarr"), 80, 20)
    assert any(line.plain.startswith("NOT publishable:") for line in lines)
    assert "`lensloop status` gives every reason" in lines[-1].plain


def test_charts_explain_missing_networks_and_coverage(tmp_path):
    view = build_fixed_seed_store(tmp_path / "run.zarr")
    assert not {"losses", "coverage", "ranks"} & collect_charts(view, view.latest_round, None).keys()
    assert "No network was trained" in extract_section_text(view, "training")
    assert extract_section_text(view, "checks").count("Not tested") == 2
    assert re.search(r"member 4.*38 finished\s+2 left out", extract_section_text(view, "posterior"), re.DOTALL)
