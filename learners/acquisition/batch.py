"""The next batch: which part of it each rule chooses, and which simulations share the matched seed."""

import numpy as np
from scipy import special

from lensloop.learners.acquisition.candidates import CandidateSet
from lensloop.learners.acquisition.expected_gain import GainModel
from lensloop.learners.acquisition.proposals import finish_batch, list_unused_candidates
from lensloop.learners.acquisition.rules import AcquisitionRule
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.records import LabelledArray
from lensloop.learners.settings import EXPECTED_GAIN, RULES, AcquisitionSettings, resolve_component

CANDIDATE_TEMPERATURES = (1, 2, 4, 9, 20, 50)
CANDIDATES_PER_TEMPERATURE = 150
MAX_POOL_CANDIDATES = 3000
MAX_GREEDY_COUNT = 256
"""The rest of a larger batch follows the tempered posterior."""
GREEDY_FRACTION = 0.7
"""Of a batch with no matched seed. The rest guards against what the regression cannot foresee."""
HALVING_GAIN_NATS = 0.1
"""The networks' gain at which that fraction halves."""
FAST_TEMPERATURE = 6.0
FAST_PRIOR_FRACTION = 0.25


def propose_batch(
    candidates: CandidateSet, gains: GainModel, count: int, used: np.ndarray, is_pending_matched: np.ndarray
) -> dict[str, LabelledArray]:
    """Choose the next batch. Hidden nuisance parameters always come from their prior.

    Args:
        candidates: What the rules choose from.
        gains: The model of the expected gain.
        count: The number of simulations.
        used: The rows of `theta` that the store has already, (simulation, parameter).
        is_pending_matched: (pending point,) of bool: those with the matched seed.

    Returns:
        The arrays of `finish_batch`: the expensive simulations in random order, then the cheap ones.
    """
    coordinates, rng, task = candidates.coordinates, candidates.rng, gains.fit.context.task
    expensive_count = count // (1 + task.cheap_ratio)
    points, is_matched = _choose_expensive(candidates, gains, expensive_count, used, is_pending_matched)
    order = rng.permutation(len(points))
    # The cheap simulations give the shape of the mean and the compressor, which profit from a wide, even design.
    cheap = rng.permutation(np.concatenate(_apply_rule(candidates, task.acquisition, count - expensive_count)))
    theta, parameters = (
        sample_prior_sobol(task.space, count, rng),
        coordinates.to_parameters(np.r_[points[order], cheap]),
    )
    # Rounding, or a user's rule, may leave the prior; such a row keeps its draw from the prior.
    rows = np.flatnonzero(task.space.is_in_support(parameters))
    theta[np.ix_(rows, coordinates.columns)] = parameters[rows]
    fast_pool = draw_fast_pool(candidates, count * task.fast_draws) if task.space.fast else None
    return finish_batch(task, theta, np.pad(is_matched[order], (0, count - len(order))), used, rng, fast_pool)


def _apply_rule(
    candidates: CandidateSet, settings: AcquisitionSettings, count: int, greedy_fraction: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points from the prior, and those of the rule. Together they leave room for the greedy ones."""
    exploration_count = min(count, int(settings.exploration * count + candidates.rng.random()))
    rule_count = count - exploration_count - min(round(greedy_fraction * (count - exploration_count)), MAX_GREEDY_COUNT)
    rule: AcquisitionRule = resolve_component(settings.rule, RULES)
    explored = candidates.sample_prior(exploration_count)
    return explored, rule(candidates, rule_count) if rule_count else explored[:0]


def _choose_expensive(
    candidates: CandidateSet, gains: GainModel, count: int, used: np.ndarray, is_pending_matched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of the expensive simulations, and which of them take the matched seed."""
    task, can_match = gains.fit.context.task, gains.matched_label is not None
    is_default = task.acquisition.rule == EXPECTED_GAIN
    # The expected gain knows nothing of what the networks have to learn.
    network_gain = gains.fit.shares @ [member.gain for member in gains.fit.likelihood.ensemble.members]
    fraction = is_default * (1 if can_match else GREEDY_FRACTION) / (1 + network_gain / HALVING_GAIN_NATS)
    explored, ruled = _apply_rule(candidates, task.acquisition, count, fraction)
    # Far from the posterior a simulation shows only the shape of the mean, which the matched seed shows best.
    points, is_matched = np.r_[explored, ruled], np.repeat([can_match, False], [len(explored), len(ruled)])
    if can_match and not is_default:
        is_matched[len(explored) :: 3] = True
    if len(points) == count:
        return points, is_matched
    options = _list_options(candidates, used if task.candidates is not None else None, gains, count - len(points))
    # With a cheap simulator, most pending rows are cheap, and add nothing to the regression of the expensive ones.
    earlier = slice(len(candidates.pending) if task.cheap_ratio else -MAX_GREEDY_COUNT, None)
    indices, is_selected_matched = gains.select_simulations(
        options,
        min(count - len(points), len(options)),
        np.r_[candidates.pending[earlier], points][-2 * MAX_GREEDY_COUNT :],
        np.r_[is_pending_matched[earlier], is_matched][-2 * MAX_GREEDY_COUNT :],
        is_reusable=task.candidates is None,
    )
    return np.r_[points, options[indices]], np.r_[is_matched, is_selected_matched]


def draw_fast_pool(candidates: CandidateSet, count: int) -> np.ndarray:
    """Draw rows of `theta` whose fast parameters follow the prior or the tempered posterior.

    Args:
        candidates: Give the posterior.
        count: The number of rows.
    """
    coordinates, rng = candidates.coordinates, candidates.rng
    theta = sample_prior_sobol(coordinates.space, count, rng)
    rows = np.flatnonzero(rng.random(count) >= FAST_PRIOR_FRACTION)
    points = _sample_tempered(candidates, FAST_TEMPERATURE, len(rows))
    theta[np.ix_(rows, coordinates.columns)] = coordinates.to_parameters(points)
    return theta


def _sample_tempered(candidates: CandidateSet, temperature: float, count: int) -> np.ndarray:
    cloud = candidates.cloud
    log_ratio = special.logsumexp(cloud.log_ratio, axis=0, b=candidates.stack[:, None])
    indices = resample_systematic(
        special.softmax(cloud.log_prior_mass + log_ratio / temperature), count, candidates.rng
    )
    return candidates.coordinates.jitter_points(cloud.points[indices], cloud.extent[indices], candidates.rng)


def _list_options(candidates: CandidateSet, used: np.ndarray | None, gains: GainModel, count: int) -> np.ndarray:
    """Return the points among which the expected gain chooses: the pool's, or draws at several temperatures."""
    if used is not None:
        points = candidates.coordinates.from_theta(list_unused_candidates(gains.fit.context.task, used))
        return points[np.argsort(gains.fit.training.compute_distance(points), kind="stable")[:MAX_POOL_CANDIDATES]]
    each = max(CANDIDATES_PER_TEMPERATURE, count)
    points = np.concatenate([_sample_tempered(candidates, temperature, each) for temperature in CANDIDATE_TEMPERATURES])
    is_usable = candidates.rng.random(len(points)) < candidates.compute_acceptance(points)
    return points[is_usable] if is_usable.sum() >= count else points
