"""A round with the map network, whose outputs are appended to each data vector.

Each simulation is compressed by the network that held out its fold, and the networks' outputs are aligned. The
observation is compressed by the first network only: an average over networks would be less noisy than a simulated row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from lensloop.learners.cnn.batches import TrainingExamples
from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.cnn.summary_regression import Predictor, fit_nonlinear_ridge, fit_ridge
from lensloop.learners.cnn.training import CnnTrainer, get_cnn_trainer
from lensloop.learners.data.batches import MIN_SIMULATIONS
from lensloop.learners.data.groups import NoiseGroups, assign_folds
from lensloop.learners.numerics import compilation
from lensloop.learners.numerics.basis import append_intercept
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.records import LabelledArray, Record, Simulations, Task
from lensloop.learners.round import learn_round

MIN_STEP_FRACTION = 0.2
"""Minimum fraction of `learner.cnn.steps` for continued training."""
ALIGNMENT_MAP_COUNT = 1024
MAX_STORED_EXAMPLES = 8192
"""Limit on the noisy realisations that one network trains on."""
BAND_COUNT = 6
FOLD_SEED = 1
"""Stored networks were trained on the folds of this seed, so it must not change."""


@dataclass(frozen=True)
class MapCompression:
    """The outputs of the trained map networks."""

    rows: np.ndarray
    """(simulation, realisation, output); NaN where there is no map."""
    compress_maps: Callable[[Sequence[np.ndarray]], np.ndarray]
    """Compresses maps that are independent of the simulations, each (bin, y, x), to (map, output)."""
    simulations: Simulations
    """Each data vector is followed by the part of `rows` that it does not predict."""
    predict_outputs: Predictor
    """Predicts the result of `compress_maps` from the data vectors of the same maps."""
    record: Record
    """The `cnn_*` arrays and the `cnn` attribute."""

    def extend_vectors(self, vectors: np.ndarray, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Extend data vectors as those of `simulations` are, to (map, feature + output).

        Args:
            vectors: (map, feature).
            maps: Their maps, each (bin, y, x), which are independent of the simulations.
        """
        return np.column_stack([vectors, self.compress_maps(maps) - self.predict_outputs(vectors)])


def assign_network_folds(task: Task, simulations: Simulations) -> np.ndarray:
    """Return each simulation's fold, (simulation,), which stays the same in later rounds.

    Simulations with one seed share a fold, since a network that trains on one has seen the others' fields. The matched
    seed gives the shape of the likelihood's mean, so it takes the fold whose network compresses the observation.

    Args:
        task: Gives the number of folds and the matched seed.
        simulations: The finished simulations.
    """
    folds, seeds = assign_folds(len(simulations.theta), task.learner.cnn.folds, FOLD_SEED), simulations.seeds
    if seeds is None:
        return folds
    _, first_rows, labels = np.unique(seeds, return_index=True, return_inverse=True)
    return np.select([seeds < 0, seeds == task.matched_seed], [folds, 0], folds[first_rows[labels]])


def _compute_targets(task: Task, simulations: Simulations) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised parameters of `theta`, and of each realisation, (simulation, realisation, parameter)."""
    space, coordinates, theta = task.space, Coordinates(task.space), simulations.theta
    row_theta = np.repeat(theta[:, None], simulations.summary.shape[1], axis=1)
    if (fast := simulations.fast) is not None:
        columns = [space.names.index(name) for name in space.fast]
        row_theta[..., columns] = np.where(np.isnan(fast), row_theta[..., columns], fast)
    prior = coordinates.from_theta(sample_prior_sobol(space, 512, 0))
    targets, row_targets = (
        (coordinates.from_theta(values.reshape(-1, theta.shape[1])) - prior.mean(0)) / prior.std(0)
        for values in (theta, row_theta)
    )
    return targets, row_targets.reshape(*row_theta.shape[:2], -1)


def _collect_examples(
    simulations: Simulations, maps: Maps, targets: np.ndarray, row_targets: np.ndarray, indices: np.ndarray
) -> TrainingExamples:
    """Return the training examples of the simulations `indices`, which use nothing of any other simulation."""
    if not len(indices):
        return TrainingExamples([], targets[:0], [], [], [])
    max_count = max(MAX_STORED_EXAMPLES // len(indices), 1)
    noisy, noisy_targets, features = [], [], []
    for index in indices:
        # Fast draws may lie outside a prior that was narrowed later.
        is_valid = np.isfinite(row_targets[index, : len(maps.noisy[index])]).all(axis=1)
        selection = slice(max_count) if is_valid.all() else np.flatnonzero(is_valid)[:max_count]
        noisy.append(maps.noisy[index][selection])
        noisy_targets.append(row_targets[index, : len(is_valid)][selection])
        features.append(simulations.summary[index, : len(is_valid)][selection])
    counts = list(map(len, noisy))
    seeds = indices if simulations.seeds is None else simulations.seeds[indices]
    groups = NoiseGroups.from_rows(targets[indices], seeds).seed.repeat(counts)
    estimates, _ = fit_ridge(np.concatenate(features), np.concatenate(noisy_targets), groups)
    clean = [maps.clean[index] for index in indices]
    return TrainingExamples(clean, targets[indices], noisy, noisy_targets, np.split(estimates, np.cumsum(counts)[:-1]))


def fit_map_compression(task: Task, simulations: Simulations, maps: Maps, previous: Record | None) -> MapCompression:
    """Train one network per fold, continuing from the weights in `previous` if it has any, and apply them.

    Args:
        task: The prior, observation, seed and settings of the run.
        simulations: The finished simulations. The networks are trained to add information to their summaries.
        maps: The simulated and observed maps.
        previous: The record of the previous round, or None in the first round.
    """
    compilation.configure_jax()
    settings, simulation_count = task.learner.cnn, len(simulations.theta)
    targets, row_targets = _compute_targets(task, simulations)
    band_count = _get_band_count(previous) if previous and "cnn" in previous.attrs else BAND_COUNT
    trainer = get_cnn_trainer(settings, len(maps.observed), targets.shape[1], band_count)
    fold = assign_network_folds(task, simulations)
    patch_counts = np.array([len(clean) for clean in maps.clean])
    is_usable = (patch_counts > 0) & np.isfinite(targets + row_targets[:, 0]).all(1)
    if previous and "cnn" in previous.attrs:
        weights = previous.arrays["cnn_weights"][1]
        step_fraction = max(1 - previous.attrs["cnn"]["simulations"] / simulation_count, MIN_STEP_FRACTION)
    else:
        # A network is used untrained while its fold holds every simulation. These moments need no labels.
        first_maps = [maps.noisy[row][0] for row in np.flatnonzero(is_usable)[: settings.batch]]
        initial_weights = trainer.standardise_features(trainer.initialise_weights(task.seed), first_maps)
        weights, step_fraction = np.tile(initial_weights, (settings.folds, 1)), 1.0
    if previous and task.learner.frozen:
        step_count, losses = 0, previous.arrays["cnn_losses"][1]
    else:
        step_count = max(round(step_fraction * settings.steps), 1)
        examples = [
            _collect_examples(simulations, maps, targets, row_targets, np.flatnonzero(is_usable & (fold != index)))
            for index in range(settings.folds)
        ]
        seed = int(np.random.default_rng([task.seed, simulation_count, 1]).integers(2**31))
        weights, losses = trainer.train(weights, maps, examples, step_count, seed)

    usable_indices = np.flatnonzero(is_usable).tolist()
    maps_per_simulation = min(
        max(ALIGNMENT_MAP_COUNT // len(usable_indices), 1), *(len(maps.noisy[row]) for row in usable_indices)
    )
    alignment_maps = [noisy for row in usable_indices for noisy in maps.noisy[row][:maps_per_simulation]]
    outputs = [trainer.compute_outputs(fold_weights, alignment_maps) for fold_weights in weights]
    # The alignment must depend on the maps only. A term in the true parameters would leak them into the rows, and the
    # posterior of the observation, which lacks that term, would be too narrow.
    alignment = np.array([np.linalg.lstsq(append_intercept(values), np.mean(outputs, axis=0))[0] for values in outputs])
    networks = [partial(_apply_network, trainer, *arrays) for arrays in zip(weights, alignment, strict=True)]

    rows = np.full(row_targets.shape, np.nan)
    for row, noisy in enumerate(maps.noisy):
        if len(noisy):
            rows[row, : len(noisy)] = networks[fold[row]](list(noisy))
    seeds = np.arange(simulation_count) if simulations.seeds is None else simulations.seeds
    labels = NoiseGroups.from_rows(simulations.theta, seeds).seed
    extended, predict_outputs = _remove_predictable_part(simulations, rows, fold, labels)
    observed = np.concatenate([network([maps.observed]) for network in networks]) - predict_outputs(task.observed[None])
    arrays: dict[str, LabelledArray] = {
        "cnn_weights": (("cnn_fold", "cnn_weight"), weights),
        "cnn_alignment": (("cnn_fold", "cnn_output_and_one", "cnn_output"), alignment),
        "cnn_observed": (("cnn_fold", "cnn_output"), observed),
        "cnn_losses": (("cnn_fold", "cnn_look"), losses),
    }
    error = np.sqrt(np.nanmean((rows - row_targets)[is_usable] ** 2, axis=(0, 1)))
    attrs = {
        "simulations": simulation_count,
        "bands": band_count,
        "steps": step_count,
        "error": dict(zip(Coordinates(task.space).axes, error.tolist(), strict=True)),
    }
    return MapCompression(rows, networks[0], extended, predict_outputs, Record(arrays, {"cnn": attrs}))


def _remove_predictable_part(
    simulations: Simulations, rows: np.ndarray, fold: np.ndarray, labels: np.ndarray
) -> tuple[Simulations, Predictor]:
    """Append to each data vector its network's outputs, less their regression on that vector.

    An output is mostly a curved function of the other features. Its correlation with them then changes with the
    parameters, and a likelihood with a constant correlation would count the same information twice.

    Args:
        simulations: The finished simulations.
        rows: The outputs, (simulation, realisation, output); NaN where there is no map.
        fold: The network of each simulation, (simulation,).
        labels: Equal for simulations that share their seed, (simulation,).

    Returns:
        The simulations with longer vectors, and the regression of the first network that has rows.
    """
    summary, residuals, predictors = np.asarray(simulations.summary), rows.copy(), []
    has_map = np.isfinite(rows).all(2)
    is_valid = has_map & np.isfinite(summary).all(2)
    for index in np.unique(fold[is_valid.any(1)]):
        selection = np.nonzero(is_valid & (fold == index)[:, None])
        groups = np.unique(labels[selection[0]], return_inverse=True)[1]
        predictions, predictor = fit_nonlinear_ridge(summary[selection].astype(float), rows[selection], groups)
        residuals[selection] -= predictions
        predictors.append(predictor)
    # Realisations that were appended later have no map.
    realisations = np.minimum(simulations.realisations, has_map.sum(1))
    return replace(simulations, summary=np.dstack([summary, residuals]), realisations=realisations), predictors[0]


def _get_band_count(record: Record) -> int:
    """Return the number of band powers of a round's networks. Those of release 0.1.0 have none."""
    return record.attrs["cnn"].get("bands", 0)


def _apply_network(
    trainer: CnnTrainer, weights: np.ndarray, alignment: np.ndarray, maps: Sequence[np.ndarray]
) -> np.ndarray:
    return append_intercept(trainer.compute_outputs(weights, maps)) @ alignment


def learn_map_round(
    task: Task,
    simulations: Simulations,
    pending: np.ndarray,
    batch_size: int,
    previous: Record | None,
    maps: Maps,
    pending_seeds: np.ndarray | None = None,
) -> Record:
    """Run `learn_round` with the networks' outputs appended to each data vector, and return both records merged.

    Args:
        task: The prior, observation, seed and settings of the run.
        simulations: The finished simulations.
        pending: Rows of `theta` that were proposed but have not finished, (row, parameter).
        batch_size: Number of rows to propose; 0 requests the final posterior.
        previous: The record of the previous round, or None in the first round.
        maps: The simulated and observed maps.
        pending_seeds: The seeds of the pending rows, (row,).
    """
    if np.count_nonzero(simulations.realisations) < MIN_SIMULATIONS:
        return learn_round(task, simulations, pending, batch_size, previous, pending_seeds)
    with threadpool_limits(1):
        compression = fit_map_compression(task, simulations, maps, previous)
    observed = compression.extend_vectors(task.observed[None], [maps.observed])[0]
    # An approximate covariance has no entries for the outputs. The realisations give the whole covariance instead.
    joined_task = replace(task, observed=observed, covariance=None)
    record = learn_round(joined_task, compression.simulations, pending, batch_size, previous, pending_seeds)
    # The store's `feature` dimension excludes the network's outputs.
    arrays = {
        name: (dims, values[..., : len(task.observed)] if dims[-1:] == ("feature",) else values)
        for name, (dims, values) in record.arrays.items()
    }
    return Record(arrays | compression.record.arrays, record.attrs | compression.record.attrs)
