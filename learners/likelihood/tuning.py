"""Hyperparameter search for the compressor and the ensemble, with Optuna.

Trials are stored as JSON in each round's record. The Optuna study is rebuilt from them, so it survives a restart.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lensloop.learners.likelihood.context import TrainingContext
from lensloop.learners.likelihood.selection import ContrastiveValidationSet, is_significantly_better
from lensloop.learners.records import Simulations, Task

TUNING_COST_FRACTION = 0.01
"""The nominal cost of a round's trials, as a fraction of the cost of all simulations so far."""
MAX_TRIALS = 12
WIDTHS = (24, 48, 96)
SPARE_SUMMARIES = (0, 3)
MAX_RECORDED_TRIALS = 200
"""Number of most recent trials in a record. Older trials remain in the records of earlier rounds."""


def compute_trial_count(task: Task, simulation_count: int) -> int:
    """Return the number of trials for one round. It uses a nominal trial cost, since timing is not reproducible.

    Args:
        task: The prior, observation, seed and settings of the run.
        simulation_count: Number of simulations in the training set.
    """
    if task.learner.trials is not None:
        return task.learner.trials
    return min(
        MAX_TRIALS,
        int(TUNING_COST_FRACTION * task.simulation_seconds * simulation_count / (2 + simulation_count / 500)),
    )


def tune_hyperparameters(
    simulations: Simulations,
    incumbent: TrainingContext,
    compressor: str,
    trials: list[dict[str, Any]],
    trial_count: int,
    rng: np.random.Generator,
) -> tuple[TrainingContext, list[dict[str, Any]]]:
    """Run more trials, and select the best hyperparameters.

    A trial's value is its validation score minus that of `incumbent`, in nats, so values are comparable between rounds.

    Args:
        simulations: The finished simulations.
        incumbent: The context with the current hyperparameters.
        compressor: Name of the compressor that every trial uses.
        trials: The trials of earlier rounds.
        trial_count: Number of new trials.
        rng: Source of all random numbers.

    Returns:
        The best context, which is `incumbent` unless a trial is significantly better, and the trials to record.
    """
    import optuna  # Most runs never tune, and it is slow to load.

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space: dict[str, optuna.distributions.BaseDistribution] = {
        "width": optuna.distributions.CategoricalDistribution(WIDTHS),
        "learning_rate": optuna.distributions.FloatDistribution(1e-3, 2e-2, log=True),
        "weight_decay": optuna.distributions.FloatDistribution(1e-3, 3.0, log=True),
        "radius": optuna.distributions.FloatDistribution(3.0, 40.0, log=True),
        "spare_summaries": optuna.distributions.IntDistribution(*SPARE_SUMMARIES),
    }
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=int(rng.integers(2**31))))
    study.add_trials(
        optuna.trial.create_trial(params=t["params"], distributions=space, value=t["value"]) for t in trials
    )
    validation_set = ContrastiveValidationSet.draw_samples(incumbent.training, incumbent.coordinates, rng)
    seed, members = rng.integers(2**31), incumbent.task.learner.members

    def compute_scores(context: TrainingContext) -> np.ndarray:
        """Score a member of each kind. Every trial gets the same random numbers."""
        common_rng, count = np.random.default_rng(seed), 1 + max(map(members.index, members))
        scores = (
            context.fit_baseline(compressor, common_rng).train_members(count, common_rng).compute_scores(validation_set)
        )
        return scores[validation_set.fold < count]

    rows = incumbent.training.indices[incumbent.training.owner]
    reference, best, best_value, trials = compute_scores(incumbent), incumbent, 0.0, list(trials)
    for _ in range(trial_count):
        trial = study.ask(space)
        task = replace(incumbent.task, learner=incumbent.task.learner.model_copy(update=trial.params))
        context = TrainingContext.from_simulations(task, simulations, incumbent.training.posterior_gaussian)
        # Another radius can leave out other outliers, and then the scores are not of the same rows.
        is_comparable = np.array_equal(context.training.indices[context.training.owner], rows)
        trial_scores = compute_scores(context) if is_comparable else reference
        value = float(np.mean(trial_scores - reference))
        study.tell(trial, value)
        number = trials[-1]["number"] + 1 if trials else 0
        trials.append(
            {"number": number, "simulations": len(context.training.points), "params": trial.params, "value": value}
        )
        if value > best_value and is_significantly_better(trial_scores, reference):
            best, best_value = context, value
    return best, trials[-MAX_RECORDED_TRIALS:]
