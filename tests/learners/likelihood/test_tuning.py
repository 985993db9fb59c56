from lensloop.learners.likelihood.tuning import compute_trial_count
from lensloop.learners.records import Task
from lensloop.learners.round import learn_round
from tests.support.inputs import toy_problems


def test_trial_count_increases_with_simulation_cost():
    counts = [
        compute_trial_count(Task(toy_problems.BOX, toy_problems.OBSERVED, 0, simulation_seconds=s), 200)
        for s in (0, 5, 3600)
    ]
    assert counts[0] == 0 < counts[1] < counts[2] <= 12


def test_tuning_resumes_from_recorded_trials(monkeypatch):
    # Each additional width or summary count would compile new networks.
    monkeypatch.setattr("lensloop.learners.likelihood.tuning.WIDTHS", (48,))
    monkeypatch.setattr("lensloop.learners.likelihood.tuning.SPARE_SUMMARIES", (1, 1))
    task, simulations = toy_problems.make_task(trials=2), toy_problems.simulate_around_truth(150)
    first = learn_round(task, simulations, simulations.theta[:0], 5, None)
    second = learn_round(task, simulations, simulations.theta[:0], 0, first)
    assert [trial["number"] for trial in second.attrs["trials"]] == [0, 1, 2, 3]
    assert second.attrs["trials"][:2] == first.attrs["trials"] and toy_problems.is_exact(second, 0.6, (0.75, 1.4))
