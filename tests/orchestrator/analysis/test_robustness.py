import json

import numpy as np
import pytest
from scipy import stats

import lensloop

MARKUP_NAME = "<b>large</b> $scales"


def test_analyses_match_exact_posteriors_and_bayes_factor(problem, cli, tmp_path):
    store, sigma = problem.store, problem.sigma
    assert cli("analyse", store, MARKUP_NAME, "--without", "ell>50")[0] == 0
    assert cli("analyse", store, "fixed", "--parameters", "b=0", "a={normal=[0.2,0.1]}")[0] == 0
    lensloop.analyse(
        store, "both", features=["0:2", "noise*"], parameters={"b": {"bounds": [-0.9, 0.5]}, "a": stats.uniform(-1, 2)}
    )
    analyses = json.loads(cli("analyse", store, "--json")[1])["analyses"]
    cut, fixed = analyses[MARKUP_NAME], analyses["fixed"]
    assert cut["feature_count"] == 4 and cut["shift"]["a"] == pytest.approx(np.sqrt(2), abs=0.35)
    assert cut["width_ratio"]["b"] == pytest.approx(np.sqrt(2), rel=0.15)
    assert "b" not in fixed["posterior"] and fixed["posterior"]["a"]["mean"] == pytest.approx(0.25, abs=0.15 * sigma)
    assert lensloop.open(store).analyses["fixed"].likelihood.names == ("a",)

    expected = np.log(4 * stats.norm.pdf(0, -0.2, sigma) * stats.norm.pdf(0.2, 0.3, np.sqrt(2) * sigma))
    assert lensloop.compare(store, "fixed")["log_bayes_factor"] == pytest.approx(expected, abs=0.4)
    # Bounds that remove only prior volume raise the evidence by the ratio of the volumes.
    assert lensloop.compare(store, "both", MARKUP_NAME)["log_bayes_factor"] == pytest.approx(np.log(2 / 1.4), abs=0.06)
    assert analyses["baseline"]["log_evidence"] == lensloop.status(store)["log_evidence"] < 0
    exit_status, _, message = cli("compare", store, MARKUP_NAME)
    assert exit_status == 2 and "different summaries" in message

    lensloop.validate(store, problem.observed, paired=problem.observed + 1, analysis=MARKUP_NAME)
    lensloop.report(store, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<h2>Robustness</h2>" in page and "<h2>Validation on an array" in page
    assert "&lt;b&gt;large" in page and "<b>large" not in page
    assert lensloop.status(store)["state"] == "finished"


def test_distant_fixed_value_is_not_publishable(problem):
    summary = lensloop.analyse(problem.store, "distant", parameters={"a": -0.99})["analyses"]
    assert summary["baseline"]["publishable"] and "outside the region" in summary["distant"]["reasons"][0]
    assert lensloop.compare(problem.store, "distant")["reasons"]


def test_blind_store_shows_only_shifts_and_updates_outdated_analyses(problem, cli):
    store = problem.store
    lensloop.analyse(store, "cut", without="2")
    lensloop.analyse(store, "fixed", parameters={"b": 0})
    problem.refit(blind=True, learner={"compressors": ["score"], "features": ["!noise_1"]})
    with pytest.raises(lensloop.BAD_INPUT, match="earlier round"):
        lensloop.validate(store, analysis="cut")
    summary = lensloop.analyse(store)
    assert list(summary["analyses"]) == ["baseline", "cut"] and not summary["outdated"]
    cut = summary["analyses"]["cut"]
    assert (cut["feature_count"], cut["posterior"], cut["log_evidence"]) == (4, {}, None) and cut["shift"]["a"] > 1
    assert lensloop.status(store)["log_evidence"] is None
    assert lensloop.validate(store, problem.observed + 1)["posteriors"] == []
    assert "shift" in lensloop.open(store).figure("robustness").axes[0].get_xlabel()
    for call in (
        lambda: lensloop.analyse(store, "other", parameters={"a": 0.3}),
        lambda: lensloop.compare(store, "cut"),
        lambda: lensloop.validate(store, problem.observed),
        lambda: lensloop.open(store).likelihood,
        lambda: lensloop.open(store).analyses["cut"].posterior,
    ):
        with pytest.raises(lensloop.BAD_INPUT, match="is blind"):
            call()
    assert list(lensloop.analyse(store, "cut", remove=True)["analyses"]) == ["baseline"]


def test_invalid_analysis_is_refused_and_stores_nothing(problem, cli):
    for arguments, cause in (
        (["x"], "needs either remove"),
        (["baseline", "--without", "0"], "the run itself"),
        (["--without", "0"], "no name"),
        (["x", "--remove"], "no analysis 'x'"),
        (["x", "--features", "z/*"], "matches no feature"),
        (["x", "--parameters", "A=0"], "did you mean a?"),
        (["x", "--parameters", "c=1"], "is fixed"),
        (["x", "--parameters", "a=1.5"], "within the run's prior"),
        (["x", "--parameters", "a={normal=[0.9,0.2]}"], "within the run's prior"),
        (["x", "--parameters", "a={uniform=[1,0]}"], "reversed"),
        (["x", "--parameters", "a"], "expected NAME=NUMBER"),
        (["x", "--parameters", "a=0", "b=0"], "nothing to infer"),
    ):
        exit_status, _, message = cli("analyse", problem.store, *arguments)
        assert exit_status == 2 and cause in message, message
    assert not (problem.store / "analyses").exists()
