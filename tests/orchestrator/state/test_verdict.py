"""The verdict is the same in every output, and the step that each reason names corrects it."""

import json
import re
import sys
import tarfile

import numpy as np
import pytest

import lensloop
from lensloop.learners.checks.verdict import may_stop_early
from lensloop.orchestrator import api
from lensloop.orchestrator.execution.learner import LearnerProcess
from lensloop.orchestrator.views.model import text
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store
from tests.support import cases, golden_store
from tests.support.stub_learner import stub_rounds

SIMULATOR_TABLE = '[simulator]\npython = "simulator.py:simulate"'


def simulate_vector(theta, seed):
    return np.r_[theta, theta.sum()] + np.random.default_rng(seed).normal(0, 0.1, 3)


class Case:
    """One store, whose driver and stub learner run in this process. The stub's error is 10 / successes."""

    def __init__(self, directory, cli):
        self.directory, self.store, self.table, self.cli = directory, directory / "run.zarr", directory / "t.txt", cli
        self.call_seeds, self.failure_period = [], None

    def write_config(self, budget, *replacements):
        self.config = cases.write_case(self.directory, budget=budget)
        for old, new in replacements:
            cases.replace_text(self.config, old, new)
        return self.config

    def run_campaign(self, driver):
        campaign = driver._campaign
        campaign.reserve_rows()
        campaign.ensure_schedule(1)
        while not campaign.manifest.finished:
            campaign.commit_outcomes([self._simulate_row(campaign.columns, row) for row in campaign.pending_rows])
            step = campaign.get_next_step()
            campaign.add_round(step, campaign.fit_round(step, LearnerProcess(1, 0)))

    def _simulate_row(self, columns, row):
        self.call_seeds.append(seed := int(columns["seed"][row]))
        if self.failure_period and row % self.failure_period == 0:
            return Outcome(int(row), None, message="diverged")
        return Outcome(int(row), simulate_vector(columns["theta"][row], seed)[None])

    def write_results(self, theta, seeds, failure_count=0):
        vectors = np.array([*map(simulate_vector, theta, seeds, strict=True)])
        vectors[:failure_count] = np.nan
        np.savetxt(self.table, np.column_stack([theta, seeds, vectors]), fmt="%.17g", header="a b seed x y z")

    def import_suite(self, count, failure_count=0):
        """Create a finished store with no simulator. Returns the suite's points and seeds."""
        suite = np.random.default_rng(0).uniform(-1, 1, (count, 2)), np.arange(1, count + 1)
        self.write_results(*suite, failure_count)
        lensloop.import_simulations(self.store, self.table, config=self.write_config(0, (SIMULATOR_TABLE, "")))
        self.run_command("resume")
        return suite

    def get_reason(self):
        (reason,) = lensloop.status(self.store)["reasons"]
        return reason

    def run_command(self, name, reason=None):
        """Run the command `name` as `reason`, by default the only one, spells it. Returns its output."""
        paths = {"STORE": self.store, "FILE": self.config, "TABLE": self.table}
        words = re.search(rf"`lensloop ({name} .*?)`", reason or self.get_reason())[1].split()
        code, out, err = self.cli(*(paths.get(word, word) for word in words))
        assert code == 0, err
        return out


@pytest.fixture
def case(tmp_path, cli, monkeypatch):
    case = Case(tmp_path, cli)
    monkeypatch.setitem(sys.modules, "lensloop.learners.round", stub_rounds)
    monkeypatch.setattr(LearnerProcess, "run_request", lambda _, request: request.compute_result())
    monkeypatch.setattr(api.Driver, "run_campaign", lambda driver: case.run_campaign(driver))
    return case


def test_commands_and_functions_agree_and_larger_budget_converges(case, cli):
    run_output = cli("run", case.write_config(24), "--store", case.store)[1]
    reason = case.get_reason()
    assert "The error of a is 0.42σ" in reason
    for output in (run_output, cli("status", case.store)[1], cli("check", case.store)[1]):
        assert output.endswith(f"NOT publishable:\n- {reason}\n")
    status, check = (json.loads(cli(name, case.store, "--json")[1]) for name in ("status", "check"))
    assert status["check"] == check == lensloop.check(case.store) == lensloop.open(case.store).check()
    assert (status["publishable"], check["publishable"], check["reasons"]) == (False, False, [reason])
    assert case.run_command("resume").endswith("\nPublishable.\n")
    assert lensloop.check(case.store)["publishable"] is True


def test_run_stopped_at_tolerance_names_step_that_simulates(case):
    lensloop.run(case.write_config(60, ("[budget]", "[budget]\ntolerance = 0.5")), case.store)
    call_count = len(case.call_seeds)
    assert lensloop.resume(case.store, simulations=70).status()["stopped_by"] == "tolerance"
    assert len(case.call_seeds) == call_count
    assert "in the config, remove budget.tolerance" in case.get_reason()
    cases.replace_text(case.config, "tolerance = 0.5", "")
    assert "Publishable" in case.run_command("resume")
    assert len(case.call_seeds) == 70


@pytest.mark.parametrize("change", [{"outside_mass": 0.2}, {"seeds": 1}, {"coverage": {"passed": False}}])
def test_tolerance_does_not_stop_run_that_needs_simulations(change):
    check = stub_rounds.make_check(["a"], 100, 0.1)
    assert may_stop_early(check, 0.2)
    assert not may_stop_early(check | change, 0.2)


def test_failed_rows_are_retried_with_their_seeds(case):
    case.failure_period = 5
    lensloop.run(case.write_config(50), case.store)
    assert "10 of the 50 simulations near the posterior failed" in case.get_reason()
    case.failure_period = None
    assert "Publishable" in case.run_command("resume")
    assert case.call_seeds[50:] == case.call_seeds[:50:5]


@pytest.mark.parametrize("has_simulator", [True, False])
def test_failures_are_random_changes_verdict_without_refit(case, has_simulator):
    if has_simulator:
        case.failure_period = 5
        lensloop.run(case.write_config(50), case.store)
    else:
        case.import_suite(50, failure_count=10)
    assert "set simulator.failures_are_random = true" in case.get_reason()
    rounds, tables = Store(case.store).manifest.rounds, case.config.read_text() + "[simulator]\n" * (not has_simulator)
    for value in (True, False):
        case.config.write_text(f"{tables}failures_are_random = {json.dumps(value)}\n")
        assert lensloop.resume(case.store, config=case.config).check()["publishable"] is value
        assert lensloop.resume(case.store).config["simulator"]["failures_are_random"] is value
    assert ("--retry-failed" in case.get_reason()) == has_simulator
    assert Store(case.store).manifest.rounds == rounds
    case.config.write_text(f"{tables}failures_are_random = 'yes'\n")
    with pytest.raises(lensloop.BAD_INPUT, match=r"simulator\.failures_are_random .*'yes'"):
        lensloop.resume(case.store, config=case.config)


def test_failed_imports_are_replaced_by_importing_their_reruns(case):
    theta, seeds = case.import_suite(50, failure_count=10)
    case.write_results(theta[:10], seeds[:10])
    case.run_command("import")
    assert "has not finished" in case.get_reason()
    assert "50 simulations done, 50 imported" in case.run_command("resume")
    assert lensloop.check(case.store)["publishable"]


def test_store_without_simulator_converges_by_propose_and_import(case):
    case.import_suite(24)
    reason = case.get_reason()
    assert "lensloop resume" not in reason and "lensloop import" in reason
    cases.replace_text(case.config, "simulations = 0", re.search(r"budget\.(simulations = \d+)", reason)[1])
    while "Wrote" in case.run_command("propose", reason):
        reason, batch = case.get_reason(), np.loadtxt(case.table, skiprows=1, ndmin=2)
        case.write_results(batch[:, :2], batch[:, -1].astype(int))
        case.run_command("import", reason)
    assert lensloop.check(case.store)["publishable"]


def test_fit_for_another_observation_is_not_publishable(case, cli):
    case.import_suite(50)
    assert lensloop.status(case.store)["publishable"]
    (case.directory / "observed.txt").write_text("0.1 0.1 0.2")
    lensloop.import_simulations(case.store, case.table, config=case.config)
    assert "for another observation" in case.get_reason()
    code, _, err = cli("check", case.store)
    assert code == 2 and case.get_reason() in err
    assert "Publishable" in case.run_command("resume")


def test_forecast_counts_failed_rows_and_excludes_imported_ones(case):
    case.import_suite(40, failure_count=20)
    # An error of 0.5σ at 40 rows reaches 0.3σ at 40 × (0.5 / 0.3)² = 111 rows, of which the budget pays 71.
    forecast = text.format_convergence_forecast(view := RunViewModel(Store(case.store)), view.latest_round)
    assert float(re.match(r"needs a budget of about (\d+)", forecast)[1]) == pytest.approx(71, abs=5)


def test_round_of_first_release_is_refitted_without_simulation(tmp_path):
    with tarfile.open(golden_store.DIRECTORY / "1.tar.xz") as archive:
        archive.extractall(tmp_path)
    before = lensloop.status(store := tmp_path / "run.zarr")
    assert not before["publishable"] and "`lensloop resume STORE`" in before["reasons"][0]
    after = lensloop.resume(store).status()
    assert (after["state"], after["simulations"]) == ("finished", before["simulations"])
    assert "s_8" in after["check"]["errors"]
    assert lensloop.resume(store).status()["round"] == after["round"] == before["round"] + 1
