"""From the rows of a store to a screened, standardised training set."""

from dataclasses import dataclass, field, replace

import numpy as np

from lensloop.learners.data.groups import NoiseGroups
from lensloop.learners.data.nuisance import transport_nuisance
from lensloop.learners.data.outliers import find_outliers
from lensloop.learners.data.standardisation import Standardiser, fit_standardiser
from lensloop.learners.data.training_set import MAX_ROWS, MAX_VALUES, TrainingSet
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.records import Simulations, Task


@dataclass(frozen=True)
class Screening:
    """What was done to the rows before any fit."""

    outliers: list[int] = field(default_factory=list)
    """The store's index of each simulation that had a realisation left out."""
    redrawn_nuisance: list[str] = field(default_factory=list)
    """The hidden parameters that were brought to their prior."""
    repeated_noise_count: int = 0
    """The simulations that were found to share their noise, although no seed declares it."""


def prepare_training_set(
    task: Task,
    simulations: Simulations,
    indices: np.ndarray,
    posterior_gaussian: GaussianApproximation,
    standardiser: Standardiser | None = None,
) -> tuple[TrainingSet, Screening]:
    """Build the training set of some simulations.

    Args:
        task: Gives the priors, the observation and the settings.
        simulations: All finished rows.
        indices: The successful simulations to use.
        posterior_gaussian: Where the posterior was last seen.
        standardiser: The units of another training set; by default they are fitted.
    """
    data, theta, owner, realisation = _select_rows(task, simulations, indices)
    seeds = np.arange(len(indices)) if simulations.seeds is None else simulations.seeds[indices]
    slow = [name not in task.space.fast for name in task.space.names]
    training = TrainingSet(
        Coordinates(task.space).from_theta(theta),
        data,
        owner,
        realisation,
        indices,
        NoiseGroups.from_rows(simulations.theta[indices][:, slow], seeds),
        len(task.learner.members),
        Standardiser.make_identity(data.shape[1]),
        posterior_gaussian,
        task.learner.radius,
    )
    is_outlier = find_outliers(training, task.observed)
    outliers = np.unique(indices[owner[is_outlier]]).tolist()
    if outliers:
        training, theta = training.select_rows(~is_outlier), theta[~is_outlier]
    if standardiser is None:
        stride = max(1, len(training.data) // max(20_000, 4 * data.shape[1]))
        standardiser = fit_standardiser(training.data[::stride], training.groups.seed_count * training.row_counts.min())
    training = replace(training, data=standardiser(training.data), standardiser=standardiser)
    training, redrawn = transport_nuisance(training, theta, task.space)
    return training, Screening(outliers, redrawn)


def _select_rows(task: Task, simulations: Simulations, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the data, (row, feature), the free parameters, and each row's index in `indices` and realisation."""
    feature_count = simulations.summary.shape[-1]
    max_count = max(1, min(MAX_ROWS, MAX_VALUES // feature_count) // len(indices))
    counts = np.minimum(simulations.realisations[indices], max_count).astype(int)
    owner = np.repeat(np.arange(len(indices)), counts)
    ranks = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    # Evenly spaced, since neighbouring realisations may share a field.
    chosen = indices[owner], ranks * simulations.realisations[indices].astype(int)[owner] // counts[owner]
    theta = simulations.theta[chosen[0]].astype(float)
    if simulations.fast is not None:
        columns, values = [task.space.names.index(name) for name in task.space.fast], simulations.fast[chosen]
        theta[:, columns] = np.where(np.isnan(values), theta[:, columns], values)
    return simulations.summary[chosen], theta, owner, chosen[1]
