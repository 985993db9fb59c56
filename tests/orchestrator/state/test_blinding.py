"""What a blind store hides, unblinding, and the frozen compressor."""

import dataclasses
import json
import re

import numpy as np
import pytest

import lensloop
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.blinding import find_mock_round
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.record import encode_config_record
from lensloop.orchestrator.driver.progress import ProgressDisplay
from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.state.poller import StorePoller
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.terminal.screen import render_screen
from lensloop.storage.reader import Store
from tests.support.store_builder import StoreBuilder

SECRET = "0.314159"


def override_config(inputs, **tables):
    return dataclasses.replace(inputs, config=parse_config(inputs.config.model_dump() | tables))


@pytest.fixture
def builder(tmp_path):
    with StoreBuilder(tmp_path / "run.zarr", budget=60) as builder:
        builder.inputs = override_config(builder.inputs, blind=True)
        builder.writer.add_config(*encode_config_record(builder.inputs))
        builder.run_batches([40, 20, 0], get_message=lambda row: f"diverged at omega_m={SECRET}" * (row == 45))
    return builder


def test_outputs_hide_values_until_unblinded(builder, cli):
    store, page = builder.path, builder.path.with_name("report.html")
    s_8 = Store(store).attrs("rounds/2")["posterior"]["s_8"]["mean"]
    value = re.compile(rf"{s_8:.3f}|{str(s_8)[:6]}")

    def collect_outputs():
        texts = [cli(*command)[1] for command in (["status", store], ["status", store, "--json"], ["monitor", store])]
        texts.append("\n".join(line.plain for line in render_screen(RunViewModel(Store(store)), 120, 40)))
        assert cli("report", store, "--out", page)[0] == 0
        return [*texts, re.sub(r"(?s)<(script|style).*?</\1>", "", page.read_text())]

    for text in collect_outputs():
        assert not value.search(text) and SECRET not in text
        assert "coverage" in text.lower() and "diverged" in text
    charts = set(re.findall(r'data-name="(\w+)"', page.read_text()))
    assert {"convergence", "coverage", "residuals"} <= charts
    assert not {name for name in charts if re.match("posterior|acquisition|history|prediction|constraints", name)}

    assert cli("unblind", store)[0] == 0
    (entry,) = json.loads(cli("status", store, "--json")[1])["unblinded"]
    assert entry["round"] == 2 and lensloop.unblind(store) == entry
    assert lensloop.status(store)["state"] == "finished"
    for text in collect_outputs():
        assert value.search(text) and SECRET in text


def test_posterior_access_is_rejected_while_blind(builder, cli, tmp_path):
    store, config = builder.path, builder.inputs.path
    for command in (
        ["export", store, "--chain", tmp_path / "chain"],
        ["export", store, "--plot", tmp_path / "plot.png"],
        ["tension", store, store],
        ["components", store, "--prior", store, "--params", "omega_m", "sigma_8"],
        ["report", store, "--out", tmp_path / "a.html", "--overlay", store],
        ["resume", store, "--config", config],  # The file itself does not say blind = true.
    ):
        code, _, errors = cli(*command)
        assert code == 2 and "lensloop unblind" in errors, command
    run = lensloop.open(store)
    assert "theta" not in run.simulations
    for call in (run.round, run.figure, lambda: run.figure("acquisition")):
        with pytest.raises(InputError, match="is blind"):
            call()


def test_state_layer_withholds_values_while_blind(builder):
    poller = StorePoller(Store(builder.path))
    accessors = [
        lambda: poller.get_theta([0]),
        lambda: poller.reader.get_constraints(2),
        lambda: poller.reader.read_posterior(),
    ]
    for accessor in accessors:
        with pytest.raises(InputError, match="is blind"):
            accessor()
    diagnostics = poller.reader.read_diagnostics(2)
    assert diagnostics.prediction is None and np.isfinite(diagnostics.residuals).all()
    assert poller.get_message(45) == poller.get_output(45) == "diverged at omega_m=#"

    lensloop.unblind(builder.path)
    poller.poll()
    assert all(accessor() is not None for accessor in accessors)
    assert poller.reader.read_diagnostics(2).prediction is not None
    assert poller.get_message(45) == poller.get_output(45) == f"diverged at omega_m={SECRET}"


def test_progress_line_omits_result_while_blind(builder, capsys):
    disagreement = Store(builder.path).attrs("rounds/2")["disagreement"]
    ProgressDisplay(quiet=False).print_round(Campaign(builder.writer, builder.inputs))
    assert capsys.readouterr().err == f"Round 2, 60 simulations: blind, error {disagreement:.2f}σ\n"


def test_new_observation_is_blind_again(builder):
    lensloop.unblind(builder.path)
    campaign = Campaign.open(builder.path)
    assert not lensloop.status(builder.path)["blind"]
    campaign.apply_config(dataclasses.replace(builder.inputs, observed=np.ones(40)), same_simulator=False)
    campaign.close()
    assert lensloop.status(builder.path)["blind"]


def test_frozen_learner_requires_finished_mock_run_and_same_settings(builder):
    store = Store(builder.path)
    frozen = override_config(builder.inputs, observation={"vector": "x"}, learner={"frozen": True})
    assert find_mock_round(store, frozen, 0) == 2
    with pytest.raises(InputError, match="no simulations beyond"):
        find_mock_round(store, frozen, 10)
    with pytest.raises(InputError, match=r"the mock's \[parameters\] and \[learner\]"):
        find_mock_round(store, override_config(frozen, learner={"frozen": True, "width": 8}), 0)
    with pytest.raises(InputError, match="after a run on a mock"):
        Campaign.create(builder.path.with_name("new.zarr"), frozen)
