"""Which sequences of outcomes stop a run."""

import contextlib
import hashlib

import numpy as np
import pytest

import lensloop
from lensloop.learners.records import Record
from lensloop.orchestrator.campaign import Campaign
from lensloop.orchestrator.campaign.schedule import Step
from lensloop.orchestrator.config_loading import load_config
from lensloop.orchestrator.driver.validation import ResultValidator, duplicate_first_point
from lensloop.orchestrator.errors import RunError
from lensloop.orchestrator.formatting.status_text import format_status_lines
from lensloop.orchestrator.formatting.text import format_constraint
from lensloop.orchestrator.state.status import read_status
from lensloop.storage.outcome import Outcome
from tests.support import cases


@pytest.fixture
def campaign(tmp_path):
    campaign = Campaign.create(tmp_path / "run.zarr", load_config(cases.write_case(tmp_path, budget=200)))
    with contextlib.closing(campaign):
        campaign.ensure_schedule(2)
        design = Record({"proposals": (("proposal", "parameter"), np.random.default_rng(0).random((200, 2)))}, {})
        campaign.add_round(Step(0, 200), duplicate_first_point(design))
        yield campaign


@pytest.fixture
def receive_outcomes(campaign):
    validator = ResultValidator(campaign)

    def receive_outcomes(outcomes):
        validator.commit_outcomes(outcomes)
        validator.check_outcomes(outcomes)

    return receive_outcomes


def make_successes(rows, length=3):
    return [Outcome(row, np.random.default_rng(row).random((1, length)), 1, 0.0, 1.0) for row in rows]


def make_failures(rows):
    return [Outcome(row, None, message=f"no halo at z = {row / 7}", output="log\x1b[2J\n") for row in rows]


def test_initial_failure_streak_is_counted_in_row_order(receive_outcomes):
    receive_outcomes(make_failures([*range(3), *range(4, 20)]))
    with pytest.raises(RunError, match=r"failed 20 times in a row: no halo at z = 0\.0\nlog"):
        receive_outcomes(make_failures([3]))


def test_failure_streak_after_success_stops_run(receive_outcomes):
    receive_outcomes(make_successes(range(20)) + make_failures(range(20, 51)))
    with pytest.raises(RunError, match="32 times in a row"):
        receive_outcomes(make_failures([51]))


def test_high_failure_rate_raises_streak_threshold(receive_outcomes, campaign):
    receive_outcomes(
        make_successes(range(0, 100, 5)) + make_failures([row for row in range(140) if row % 5 or row >= 100])
    )
    assert read_status(campaign.store)["simulations"]["failed"] == 120


def test_wrong_length_result_is_held_until_one_matches(receive_outcomes, campaign):
    receive_outcomes(make_successes([0], length=5))
    assert campaign.status[0] == 0
    receive_outcomes(make_successes([1]))
    assert campaign.status[:2].tolist() == [2, 1]
    assert "returned 5 values" in campaign.columns["message"][0]


def test_simulator_that_ignores_seed_stops_run(receive_outcomes, campaign):
    with pytest.raises(RunError, match="same vector for different seeds"):
        receive_outcomes([Outcome(row, np.r_[campaign.columns["theta"][row], 1][None]) for row in range(2)])


def test_identical_integer_vectors_stop_run_after_eight_rows(receive_outcomes):
    receive_outcomes([Outcome(row, np.ones((1, 3))) for row in range(7)])
    with pytest.raises(RunError, match="same vector for different seeds"):
        receive_outcomes([Outcome(7, np.ones((1, 3)))])


def test_status_groups_failures_and_escapes_output(receive_outcomes, campaign):
    receive_outcomes(
        [*make_successes([0]), *make_failures([1, 2, 3]), Outcome(4, None, message="exited with status 1")]
    )
    lines = format_status_lines(read_status(campaign.store))
    assert lines[1 : lines.index("NOT publishable:")] == [
        f"3 failed, as row 3 did: no halo at z = {3 / 7}",
        "    | log\\x1b[2J",
        "1 failed, as row 4 did: exited with status 1",
    ]


def test_changed_dependency_stops_run_and_blocks_resume(receive_outcomes, campaign, tmp_path):
    original, rebuilt = make_successes(range(2))
    for outcome, content in ((original, b"version 1"), (rebuilt, b"version 2")):
        outcome.dependencies = {"simulator": {"nbody": hashlib.sha256(content).hexdigest()}}
    receive_outcomes([original])
    with pytest.raises(RunError, match="nbody changed during the run"):
        receive_outcomes([rebuilt])
    assert campaign.status[:2].tolist() == [1, 0]
    campaign.close()
    (tmp_path / "nbody").write_bytes(b"version 2")
    with pytest.raises(lensloop.BAD_INPUT, match="the file nbody changed"):
        lensloop.propose(tmp_path / "run.zarr", tmp_path / "batch.txt")
    (tmp_path / "nbody").write_bytes(b"version 1")
    assert lensloop.propose(tmp_path / "run.zarr", tmp_path / "batch.txt") == 199


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [(0.78912, 0.0341, "0.789 ± 0.034"), (1234.5, 210, "1234 ± 210"), (2.1e-9, 3.2e-11, "(210.0 ± 3.2)e-11")],
)
def test_constraint_shows_two_significant_digits_of_width(mean, std, expected):
    assert format_constraint({"mean": mean, "std": std}) == expected
