"""Compress each simulation with a compressor that has not seen it, in coordinates that all folds share."""

from dataclasses import dataclass, replace

import numpy as np

from lensloop.learners.compressors.protocol import CompressorInput, FittedCompressor
from lensloop.learners.data.emulator import DataFit, Emulator
from lensloop.learners.data.mean_model import MeanModel
from lensloop.learners.numerics.basis import append_intercept
from lensloop.learners.settings import COMPRESSORS, Hyperparameters, resolve_component

MAX_CROSS_FITTED_CORRELATION = 0.95


@dataclass(frozen=True)
class AlignedCompressor:
    """One compressor for each fold, fitted without that fold."""

    name: str
    folds: list[FittedCompressor]
    alignment: np.ndarray
    """(fold, summary + 1, summary): an affine map from each fold's summaries to the shared ones."""

    def compress_by_fold(self, data: np.ndarray) -> np.ndarray:
        """Apply every fold's compressor. Their mean is the summary of a vector that none of them has seen.

        Args:
            data: Standardised vectors, (row, feature).

        Returns:
            (fold, row, summary).
        """
        return np.array([append_intercept(fold(data)) for fold in self.folds]) @ self.alignment


@dataclass(frozen=True)
class CrossFit:
    """The compressors, and the summaries of their own training rows."""

    compressors: AlignedCompressor
    summaries: np.ndarray
    """(row, summary): the mean of the folds' mean compressor, plus the noise that the row's own fold passes."""
    excess_covariance: np.ndarray
    """(summary, summary): the jackknife estimate of the noise that the compressor adds by being fitted to few rows."""
    drift: np.ndarray | None = None
    """(term, fold, summary): how far the mean of each fold's summaries lies from that of their average."""


def cross_fit_compressor(
    name: str, data_fit: DataFit, emulators: list[Emulator], settings: Hyperparameters, rng: np.random.Generator
) -> CrossFit:
    """Fit a compressor without each fold, and compress that fold with it.

    Args:
        name: A key of `COMPRESSORS`, or `package.module:function`.
        data_fit: Gives the training set, and the regression on it.
        emulators: One for each fold.
        settings: Passed on to the compressor.
        rng: Passed on to the compressor.
    """
    model, training = data_fit.model, data_fit.model.training
    fold_of_row, fit_compressor = training.expand_to_rows(training.fold), resolve_component(name, COMPRESSORS)
    folds = [
        fit_compressor(CompressorInput(training, fold_of_row != index, emulator, settings, rng))
        for index, emulator in enumerate(emulators)
    ]
    outputs = np.array([append_intercept(fold(training.data)) for fold in folds])
    if np.all(outputs == outputs[0]):
        size = outputs.shape[-1] - 1
        identity = np.tile(np.eye(size + 1, size), (len(folds), 1, 1))
        return CrossFit(AlignedCompressor(name, folds, identity), outputs[0, :, :-1], np.zeros((size, size)))
    alignment = _fit_alignment(outputs, training.row_weight / training.row_weight.sum())
    aligned = outputs @ alignment
    # Where the mean curves through many σ, slightly different projections of it differ by more than the noise, and no
    # affine map removes that. The same rows pass through every fold, so most of their noise cancels in the differences.
    # A row's own difference must not enter its drift, which would restore what the other folds have overfitted.
    differences = np.hstack(list(aligned - aligned.mean(0)))
    drift = model.fit(differences)
    remainder = np.array(np.hsplit(drift.remove_shared(differences), len(folds)))
    # A row with almost no noise of its own cannot be overfitted, and would get only the error of the drift.
    if data_fit.banded.correlations[0] > MAX_CROSS_FITTED_CORRELATION:
        remainder[:, training.expand_to_rows(training.groups.seed_sizes > 1)] = 0
    summaries = aligned.mean(0) + remainder[fold_of_row, np.arange(len(fold_of_row))]
    noise = drift.extract_noise(differences)
    weights = noise.weights / training.expand_to_rows(model.noise_scale) / noise.weights.sum()
    excess = np.sum([(part.T * weights) @ part for part in np.hsplit(noise.residuals, len(folds))], axis=0)
    excess *= (len(folds) - 1) / len(folds)
    coefficients = drift.coefficients.reshape(-1, len(folds), summaries.shape[1])
    return CrossFit(AlignedCompressor(name, folds, alignment), summaries, excess, coefficients)


def transfer_cross_fit(source: CrossFit, model: MeanModel) -> CrossFit:
    """Compress rows that none of the folds has seen, and whose mean may differ from that of their training rows.

    Args:
        source: Fitted to the other rows.
        model: The regression on the new rows, in the basis of `source.drift`.
    """
    by_fold = source.compressors.compress_by_fold(model.training.data)
    summaries, drift = by_fold.mean(0), source.drift
    if drift is not None:
        # Each fold projects the difference of the two means differently. That is no error of the folds' average.
        remainder = np.hstack(list(by_fold - summaries)) - model.predict_rows(drift.reshape(len(drift), -1))
        drift = drift + model.fit(remainder).coefficients.reshape(drift.shape)
    return replace(source, summaries=summaries, drift=drift)


def _fit_alignment(outputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Regress each fold's outputs, (fold, row, summary + 1), on a consensus. The parameters play no part in it."""
    centred = outputs[..., :-1] - (weight @ outputs[..., :-1])[:, None]
    sqrt_weight = np.sqrt(weight)[:, None]
    consensus = centred[0]
    for _ in range(2):
        # Rotations bring the folds together without shrinking the directions in which they differ.
        left, _, right = np.linalg.svd((centred * sqrt_weight).mT @ (consensus * sqrt_weight))
        consensus = np.mean(centred @ left @ right, axis=0)
    return np.array([np.linalg.lstsq(output * sqrt_weight, consensus * sqrt_weight)[0] for output in outputs])
