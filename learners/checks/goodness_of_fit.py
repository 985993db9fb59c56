"""Could this simulator have made this observation?

The observation's discrepancy, averaged over the posterior, is ranked among those of held-out simulations nearby
(Gelman, Meng & Stern 1996). The uncompressed data are judged too, since a misfit need not move the summaries.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from lensloop.learners.numerics.log_variance import evaluate_log_variance, fit_log_variance
from lensloop.learners.posterior.fit import Fit

MAX_REFERENCE_COUNT = 1024
DRAW_COUNT = 256


@dataclass(frozen=True)
class GoodnessOfFit:
    """The result of the posterior-predictive tests."""

    p_values: dict[str, float]
    chi_squared: float
    expected: float
    """The mean χ² of the held-out simulations."""
    prediction: np.ndarray
    """(feature,): the posterior-predictive mean of the data vector, in its own units."""
    prediction_std: np.ndarray
    """(feature,)."""


def check_goodness_of_fit(fit: Fit, observed: np.ndarray, simulated_vector: np.ndarray) -> GoodnessOfFit:
    """Run the posterior-predictive tests.

    Args:
        fit: The likelihood and its posterior.
        observed: The data vector, (feature,).
        simulated_vector: Any simulated one, (feature,); it supplies the features that never vary.
    """
    training, standardiser, validation = fit.training, fit.training.standardiser, fit.model.validation
    nearest, data = fit.nearest_indices[:MAX_REFERENCE_COUNT], standardiser(observed)
    # For the simulations and for the observation: χ², the loss of the summaries, and the point.
    simulated, seen, moments = list[np.ndarray](), list[np.ndarray](), []
    for fold, (member, emulator) in enumerate(zip(validation.members, fit.context.emulators, strict=True)):
        rows, draws = (
            training.checked_row[nearest[training.fold[nearest] == fold]],
            fit.estimate.samples[fold, :DRAW_COUNT],
        )
        for result, points, vectors, summaries in (
            (simulated, training.row_points[rows], training.data[rows], fit.model.cross_fit.summaries[rows]),
            (seen, draws, data, fit.likelihood.observed[fold]),
        ):
            if len(points):
                chi_squared = np.sum((vectors @ emulator.whitening - emulator.predict(points)) ** 2, axis=1)
                prediction = validation.predict(points)
                residuals = validation.whiten_residuals(fold, prediction, summaries)
                loss = member.compute_residual_loss(residuals, prediction.condition)
                result.append(np.column_stack([chi_squared, loss, points]))
        colouring = linalg.inv(emulator.whitening)
        predicted = emulator.predict(draws) @ colouring
        moments.append((predicted.mean(0), predicted.var(0), np.sum(colouring**2, axis=0)))
    reference, sample, basis = np.concatenate(simulated), np.concatenate(seen), fit.context.emulators[0].basis
    reference_terms, terms = (basis.evaluate(rows[:, 2:]) for rows in (reference, sample))
    log_scale = fit_log_variance(basis, reference_terms, reference[:, :1], np.ones(len(reference)))
    reference_scale, scale = (np.exp(evaluate_log_variance(log_scale, each)[:, 0]) for each in (reference_terms, terms))
    ratio = np.mean(sample[:, 0] / scale)
    p_values = {
        "uncompressed": _compute_tail_probability(ratio, reference[:, 0] / reference_scale),
        "compressed": _compute_tail_probability(np.mean(sample[:, 1]), reference[:, 1]),
    }
    constant = standardiser.constant
    if not np.allclose(observed[constant], simulated_vector[constant], rtol=1e-5, atol=0):
        p_values["constant_features"] = 1 / (len(training.points) + 1)
    mean, spread, noise = np.mean(moments, axis=0)
    expected, expected_std = np.full((2, len(observed)), np.nan)
    expected[constant], expected_std[constant] = simulated_vector[constant], 0
    width = np.sqrt(spread + noise * scale.mean() / len(mean))
    expected[standardiser.kept] = standardiser.invert(mean)
    expected_std[standardiser.kept] = (standardiser.invert(mean + width) - standardiser.invert(mean - width)) / 2
    return GoodnessOfFit(p_values, float(ratio * scale.mean()), float(scale.mean()), expected, expected_std)


def _compute_tail_probability(value: float, reference: np.ndarray) -> float:
    """Return the probability of so large a value. Past the top quarter the tail is exponential, of uncertain scale."""
    counted, threshold = float(np.mean(reference >= value)), np.quantile(reference, 0.75)
    if value <= threshold:
        return counted
    excess = reference[reference > threshold] - threshold
    return max(counted, float(0.25 * (1 + (value - threshold) / (excess.sum() + 1e-100)) ** -len(excess)))
