"""The posterior's density in the user's parameters, and its maximum."""

from dataclasses import replace

import numpy as np

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.priors.density import compute_log_density
from lensloop.learners.priors.parameters import ParameterSpace

START_COUNT = 4
DIFFERENCE_STEP_SIGMA = 0.01
"""Large enough for networks, which compute in single precision."""
CUT_MARGIN_SIGMA = 1e-4


def compute_log_posterior(likelihood: Likelihood, parameters: np.ndarray) -> np.ndarray:
    """Return ln(likelihood × prior density) in the units of the parameters, up to a constant: (point,).

    Args:
        likelihood: Of the observation.
        parameters: The inferred parameters, (point, parameter).
    """
    log_likelihood = likelihood.log_prob(parameters)
    log_prior = compute_log_density(likelihood.space, likelihood.names, parameters)
    return np.where(np.isfinite(log_likelihood), log_likelihood + log_prior, -np.inf)


def remove_cuts(space: ParameterSpace) -> ParameterSpace:
    """Return `space` without the `bounds` of its derived parameters, and without the expressions that need them."""
    return replace(space, entries={name: e for name, e in space.entries.items() if name not in space.expressions})


def find_posterior_mode(space: ParameterSpace, uncut: Likelihood, samples: np.ndarray) -> np.ndarray:
    """Maximise the posterior's density from the best samples, and return the columns of `space.reported` there.

    Args:
        space: The parameters and priors.
        uncut: The likelihood over `remove_cuts(space)`, so that the optimiser may step across a cut.
        samples: Of the posterior, (sample, reported parameter).
    """
    from scipy import optimize  # Deferred: `export` needs only the density.

    size, std = len(space.inferred), samples.std(0) + 1e-300
    centre, scale = samples[:, :size].mean(0), std[:size]
    low, high = np.array([space.ranges[name] for name in space.inferred]).T

    def to_parameters(points: np.ndarray) -> np.ndarray:
        return np.clip(centre + scale * points, low, high)

    def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        steps = DIFFERENCE_STEP_SIGMA * np.eye(size)
        upper, lower = to_parameters(point + steps), to_parameters(point - steps)
        losses = -compute_log_posterior(uncut, np.vstack([to_parameters(point), upper, lower]))
        losses = np.nan_to_num(losses, nan=1e10, posinf=1e10)
        return losses[0], (losses[1 : size + 1] - losses[size + 1 :]) * scale / np.diag(upper - lower)

    cut_columns = [space.reported.index(name) for name in space.cuts if name in space.reported]
    cut_low, cut_high = np.array([space.cuts[space.reported[column]] for column in cut_columns]).reshape(-1, 2).T

    def compute_margins(point: np.ndarray) -> np.ndarray:
        values = space.append_derived(to_parameters(point))[cut_columns]
        return (np.array([values - cut_low, cut_high - values]) / std[cut_columns]).ravel() - CUT_MARGIN_SIGMA

    starts = np.unique(samples[:, :size], axis=0)
    starts = starts[np.argsort(-compute_log_posterior(uncut, starts))[:START_COUNT]]
    options = {
        "bounds": optimize.Bounds((low - centre) / scale, (high - centre) / scale),
        "constraints": [{"type": "ineq", "fun": compute_margins}] if cut_columns else [],
        "options": {"maxiter": 300, "ftol": 1e-7},
    }
    results = [
        optimize.minimize(compute_loss, (x - centre) / scale, jac=True, method="SLSQP", **options) for x in starts
    ]
    candidates = np.vstack([starts, *(to_parameters(result.x) for result in results)])
    candidates = candidates[space.is_in_support(candidates)]
    return space.append_derived(candidates[np.argmax(compute_log_posterior(uncut, candidates))])
