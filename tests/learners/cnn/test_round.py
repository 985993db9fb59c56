import dataclasses

import numpy as np
import pytest

from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.cnn.round import (
    FOLD_SEED,
    assign_network_folds,
    fit_map_compression,
    learn_map_round,
)
from lensloop.learners.data.groups import assign_folds
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.serialization import restore_fit
from lensloop.learners.settings import LearnerSettings

SHAPE, ROW_COUNT = (1, 16, 16), 40
RNG = np.random.default_rng(0)
THETA = RNG.uniform(0.5, 2, (ROW_COUNT, 1))


def draw_noise(count, rng):
    return rng.standard_normal((count, *SHAPE), dtype=np.float32)


def simulate_maps(theta, rng=RNG):
    """Return white-noise fields whose rms is the parameter."""
    clean = [value * draw_noise(8, rng) for value in theta[:, 0]]
    noisy = [patches + draw_noise(8, rng) for patches in clean]
    return Maps(clean, noisy, noisy[0][0], draw_noise, [(1, 1, False), (-1, 1, True)])


def make_task(frozen=False, **network):
    settings = LearnerSettings(cnn={"steps": 150, "batch": 16} | network, frozen=frozen, compressors=["score"])
    return Task(ParameterSpace({"a": Parameter(uniform=(0.5, 2))}), np.zeros(1), 0, settings)


def compute_correlation(outputs, theta):
    return np.corrcoef(outputs.reshape(len(theta), -1).T.ravel(), np.resize(theta, outputs.size))[0, 1]


def make_simulations(theta, **fields):
    """Return simulations whose one summary is uninformative."""
    summary = np.random.default_rng(1).standard_normal((len(theta), 8, 1))
    return dataclasses.replace(Simulations(theta, summary, np.full(len(theta), 8)), **fields)


SIMULATIONS, MAPS = make_simulations(THETA), simulate_maps(THETA)
TRUTH = RNG.uniform(0.5, 2, (200, 1))
HELD_OUT_MAPS = [rows[0] for rows in simulate_maps(TRUTH).noisy]


@pytest.fixture(scope="module")
def first_compression():
    return fit_map_compression(make_task(), SIMULATIONS, MAPS, None)


@pytest.mark.parametrize("loss", ["mse", "vmim"])
def test_held_out_outputs_have_distribution_of_training_rows(first_compression, loss):
    compression = (
        first_compression if loss == "mse" else fit_map_compression(make_task(loss=loss), SIMULATIONS, MAPS, None)
    )
    held_out_outputs, rows = compression.compress_maps(HELD_OUT_MAPS)[:, 0], compression.rows[..., 0]
    assert compute_correlation(rows, THETA) > 0.9
    mean_curve = np.polynomial.Polynomial.fit(THETA.repeat(8), rows.ravel(), 3)
    residual = (held_out_outputs - mean_curve(TRUTH[:, 0])) / (rows - mean_curve(THETA)).std()
    assert abs(residual.mean()) < 0.3
    assert 0.8 < residual.std() < 1.25


def test_network_weights_are_independent_of_held_out_fold(first_compression):
    fold_mask = assign_folds(ROW_COUNT, 2, FOLD_SEED) == 0
    other = simulate_maps(THETA, np.random.default_rng(9))
    clean, noisy = (
        list(np.where(fold_mask[:, None, None, None, None], replacement, original))
        for original, replacement in ((MAPS.clean, other.clean), (MAPS.noisy, other.noisy))
    )
    theta = np.where(fold_mask[:, None], THETA[::-1], THETA)
    simulations = make_simulations(theta, summary=SIMULATIONS.summary + 5 * fold_mask[:, None, None])
    compression = fit_map_compression(
        make_task(), simulations, dataclasses.replace(MAPS, clean=clean, noisy=noisy), None
    )
    weights = compression.record.arrays["cnn_weights"][1]
    assert (weights == first_compression.record.arrays["cnn_weights"][1]).all(1).tolist() == [True, False]
    np.testing.assert_array_equal(assign_folds(1000, 3, FOLD_SEED)[:77], assign_folds(77, 3, FOLD_SEED))


def test_cross_fitting_removes_overfitting_to_uninformative_maps():
    maps = simulate_maps(np.full((ROW_COUNT, 1), 3.0))
    maps = dataclasses.replace(
        maps, clean=[c[:1].repeat(8, 0) for c in maps.clean], noisy=[c[:1] + draw_noise(8, RNG) for c in maps.clean]
    )
    compression = fit_map_compression(make_task(), SIMULATIONS, maps, None)
    assert abs(compute_correlation(compression.rows, THETA)) < 3 / np.sqrt(ROW_COUNT)
    training_indices = np.flatnonzero(assign_folds(ROW_COUNT, 2, FOLD_SEED) == 1)
    assert (
        compute_correlation(
            compression.compress_maps([maps.noisy[row][0] for row in training_indices]), THETA[training_indices]
        )
        > 0.7
    )


def test_training_resumes_from_stored_weights_and_skips_failures(first_compression):
    clean, noisy = ([np.empty(0), *rows[1:]] for rows in (MAPS.clean, MAPS.noisy))
    compression = fit_map_compression(
        make_task(), SIMULATIONS, dataclasses.replace(MAPS, clean=clean, noisy=noisy), first_compression.record
    )
    assert compression.record.attrs["cnn"]["steps"] == 30
    assert np.isnan(compression.rows[0]).all()
    assert compute_correlation(compression.rows[1:], THETA[1:]) > 0.9


def test_frozen_network_is_not_retrained(first_compression):
    compression = fit_map_compression(
        make_task(frozen=True),
        SIMULATIONS,
        dataclasses.replace(MAPS, observed=HELD_OUT_MAPS[0]),
        first_compression.record,
    )
    np.testing.assert_array_equal(compression.rows, first_compression.rows)


def test_frozen_outputs_are_independent_of_labels(first_compression):
    relabelled = fit_map_compression(
        make_task(frozen=True), make_simulations(THETA[::-1]), MAPS, first_compression.record
    )
    np.testing.assert_array_equal(relabelled.rows, first_compression.rows)


def test_simulations_with_one_seed_share_fold_in_every_round():
    seeds = np.r_[-1, -1, 7, 5, 7, 9, 9, 5, 9, -1, 7, 9, 100:128]
    task = dataclasses.replace(make_task(), matched_seed=9)
    folds, unshared_folds = (assign_network_folds(task, make_simulations(THETA, seeds=s)) for s in (seeds, None))
    assert [len(set(folds[seeds == seed])) for seed in (5, 7)] == [1, 1] and not folds[seeds == 9].any()
    assert unshared_folds[seeds == 9].any()
    is_independent = (seeds < 0) | (seeds >= 100)
    np.testing.assert_array_equal(folds[is_independent], unshared_folds[is_independent])
    np.testing.assert_array_equal(assign_network_folds(task, make_simulations(THETA[:9], seeds=seeds[:9])), folds[:9])


def test_fold_that_holds_every_simulation_uses_untrained_network():
    simulations = make_simulations(THETA[:30], seeds=np.full(30, 3))
    maps = dataclasses.replace(MAPS, clean=MAPS.clean[:30], noisy=MAPS.noisy[:30])
    compression = fit_map_compression(dataclasses.replace(make_task(), matched_seed=3), simulations, maps, None)
    assert np.isnan(compression.record.arrays["cnn_losses"][1]).all(1).tolist() == [True, False]
    assert np.isfinite(compression.rows).all() and compression.rows.std() > 0


def test_realisations_have_their_own_fast_parameters_as_targets():
    fast = np.concatenate([THETA[:, None], np.random.default_rng(2).uniform(0.5, 2, (ROW_COUNT, 7, 1))], axis=1)
    noisy = [values[:, :, None, None] * draw_noise(8, RNG) + draw_noise(8, RNG) for values in fast.astype("f")]
    task = dataclasses.replace(make_task(), space=ParameterSpace({"a": Parameter(uniform=(0.5, 2), fast=True)}))
    known, unknown = (
        fit_map_compression(task, make_simulations(THETA, fast=values), dataclasses.replace(MAPS, noisy=noisy), None)
        for values in (fast, fast * np.nan)
    )
    assert known.record.attrs["cnn"]["error"]["a"] < 0.4 < 0.8 < unknown.record.attrs["cnn"]["error"]["a"]


def test_loss_is_that_of_joint_estimate_with_other_summaries(first_compression):
    exact = make_simulations(THETA, summary=THETA[:, None].repeat(8, axis=1))
    losses, alone = (
        compression.record.arrays["cnn_losses"][1][:, -5:].mean()
        for compression in (fit_map_compression(make_task(), exact, MAPS, None), first_compression)
    )
    assert losses < 0.75 * alone


def test_outputs_that_repeat_other_summary_add_no_information():
    def measure_variances(noisy):
        return np.var(noisy, axis=(-3, -2, -1))[..., None]

    simulations = make_simulations(THETA, summary=measure_variances(MAPS.noisy))
    compression = fit_map_compression(make_task(), simulations, MAPS, None)
    extended = compression.extend_vectors(measure_variances(HELD_OUT_MAPS), HELD_OUT_MAPS)
    assert abs(compute_correlation(extended[:, 1], TRUTH)) < 0.25
    assert compute_correlation(compression.compress_maps(HELD_OUT_MAPS), TRUTH) > 0.9
    assert extended[:, 1].std() == pytest.approx(compression.simulations.summary[..., 1].std(), rel=0.35)


def test_map_round_recovers_truth_and_frozen_fit_is_independent_of_observation():
    simulations, pending = Simulations(THETA, RNG.standard_normal((ROW_COUNT, 8, 1)), np.full(ROW_COUNT, 8)), THETA[:0]
    mock, low, high = (rows[0] for rows in simulate_maps(np.array([[1.2], [0.8], [1.6]])).noisy)

    def run_round(observed, previous):
        task = dataclasses.replace(make_task(frozen=previous is not None), covariance=np.eye(1))
        return learn_map_round(task, simulations, pending, 0, previous, dataclasses.replace(MAPS, observed=observed))

    mock_record = run_round(mock, None)
    assert mock_record.arrays["prediction"][1].shape == (2, 1)
    records = run_round(low, mock_record), run_round(high, mock_record)
    for record, truth in zip((mock_record, *records), (1.2, 0.8, 1.6), strict=True):
        moments = record.attrs["posterior"]["a"]
        assert abs(moments["mean"] - truth) < 3 * moments["std"] < 0.6
    outputs = [record.arrays["cnn_observed"][1][0] for record in records]
    summaries = restore_fit(make_task().space, records[0]).compress(np.column_stack([np.zeros(2), outputs]))
    for index, record in enumerate(records):
        np.testing.assert_allclose(summaries[:, index], record.arrays["ensemble_observed"][1], atol=1e-4)
    for name in (name for name in mock_record.arrays if name.startswith(("compressor", "cnn_w", "ensemble_w"))):
        np.testing.assert_array_equal(*(record.arrays[name][1] for record in records))
