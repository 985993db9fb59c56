"""Convert SciPy and NumPyro distributions to entries of `[parameters]`, which a store can keep as JSON."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lensloop.learners.priors.parameters import NORMAL_TRUNCATION_SIGMA
from lensloop.orchestrator.errors import InputError

KNOT_COUNT = 257
TAIL_SIGMA = 4.5
"""A tabulated prior ends at the quantiles of this many σ, which drops 7e-6 of its mass."""
MAX_MASS_ERROR = 0.03
_PROBE_LEVELS = np.array([0.02, 0.2, 0.5, 0.8, 0.98])


def is_distribution(value: Any) -> bool:
    """Return whether `value` looks like a distribution of SciPy or NumPyro. Neither is imported."""
    return hasattr(value, "support") and any(hasattr(value, name) for name in ("ppf", "icdf"))


def convert_distribution(distribution: Any) -> dict[str, Any]:
    """Return the prior of a continuous scalar `distribution`: an exact kind if one matches, or else a table."""
    name = getattr(getattr(distribution, "dist", distribution), "name", type(distribution).__name__)
    if hasattr(distribution, "freeze"):
        raise InputError(f"{name} is not frozen; call it with its arguments, as in scipy.stats.norm(0, 1)")
    if hasattr(distribution, "log_prob"):
        import jax  # The caller has loaded NumPyro already.

        with jax.enable_x64():
            return _convert_numpyro(distribution, name)
    if not hasattr(distribution, "pdf") or np.isinf(distribution.pdf(_get_quantile_function(distribution)(0.5))).all():
        raise InputError(f"{name} is discrete; expected a continuous distribution")
    low, high = distribution.support()
    if np.ndim(low):
        raise InputError(f"{name} has shape {np.shape(low)}; expected one scalar distribution for each parameter")
    return _match_prior(_get_quantile_function(distribution), distribution.logpdf, float(low), float(high), name)


def _get_quantile_function(distribution: Any) -> Callable[[Any], Any]:
    """`ppf` of a frozen distribution, or `icdf` of a random variable such as `scipy.stats.Normal()`."""
    return getattr(distribution, "ppf", None) or distribution.icdf


def _convert_numpyro(distribution: Any, name: str) -> dict[str, Any]:
    if distribution.shape() or distribution.is_discrete:
        problem = f"has shape {distribution.shape()}" if distribution.shape() else "is discrete"
        raise InputError(f"{name} {problem}; expected one continuous scalar distribution for each parameter")
    low = float(getattr(distribution.support, "lower_bound", -math.inf))
    high = float(getattr(distribution.support, "upper_bound", math.inf))
    try:
        return _match_prior(distribution.icdf, distribution.log_prob, low, high, name)
    except NotImplementedError, ImportError:  # Some quantile functions need TensorFlow Probability.
        return _match_prior(_estimate_quantile_function(distribution), distribution.log_prob, low, high, name)


def _estimate_quantile_function(distribution: Any) -> Callable[[Any], Any]:
    """Approximate quantiles suffice: they only place the knots, and the density there is exact."""
    import jax

    draws = np.asarray(distribution.sample(jax.random.key(0), (2**18,)))
    return lambda levels: np.quantile(draws, levels)


def _match_prior(
    compute_quantile: Callable[[Any], Any],
    compute_log_density: Callable[[Any], Any],
    low: float,
    high: float,
    name: str,
) -> dict[str, Any]:
    """Identify the kind of prior from its log density, so that every spelling of a distribution gives one entry."""
    from scipy import special  # Deferred: a TOML config does not need it.

    probes = np.asarray(compute_quantile(_PROBE_LEVELS), float)
    log_density = np.asarray(compute_log_density(probes), float)
    if not (np.isfinite(log_density).all() and (np.diff(probes) > 0).all()):
        raise InputError(f"{name} has the quantiles {probes.tolist()}; check its arguments, such as a width above 0")
    bounds = [_round_number(low), _round_number(high)]
    if np.ptp(log_density) < 1e-6 and math.isfinite(high - low):
        return {"uniform": bounds}
    if low > 0 and math.isfinite(high) and np.ptp(log_density + np.log(probes)) < 1e-6:
        return {"log_uniform": bounds}
    centre, scale = probes[2], np.ptp(probes)
    knots = np.unique(np.asarray(compute_quantile(special.ndtr(np.linspace(-1, 1, KNOT_COUNT) * TAIL_SIGMA)), float))
    knots = knots[(low < knots) & (knots < high)]
    # Quantiles alone would step over a gap between two modes.
    knots = np.union1d(knots, np.linspace(knots[0], knots[-1], KNOT_COUNT // 2))
    log_density = np.asarray(compute_log_density(knots), float).clip(-1e3)
    coefficients = np.polyfit((knots - centre) / scale, log_density, 2)
    if coefficients[0] < -1e-4 and np.ptp(np.polyval(coefficients, (knots - centre) / scale) - log_density) < 1e-6:
        width = scale / math.sqrt(-2 * coefficients[0])
        mean = round(centre - scale * coefficients[1] / (2 * coefficients[0]), 9 - math.floor(math.log10(width)))
        entry = {"normal": [float(mean) + 0.0, float(f"{width:.10g}")]}
        reach = NORMAL_TRUNCATION_SIGMA * width
        if low > mean - reach or high < mean + reach:
            entry["bounds"] = [_round_number(max(low, mean - reach)), _round_number(min(high, mean + reach))]
        return entry
    if not abs((mass := np.trapezoid(np.exp(log_density), knots)) - 1) < MAX_MASS_ERROR:
        raise InputError(f"a table of the density of {name} has the mass {mass:.3g}, not 1; give a smoother prior")
    return {"density": [[float(x), float(f"{y:.6g}")] for x, y in zip(knots, np.exp(log_density), strict=True)]}


def _round_number(value: float) -> float:
    """Remove the rounding error of SciPy's `loc + scale`, so that a bound equals the one that a file would give."""
    return float(f"{value:.14g}")
