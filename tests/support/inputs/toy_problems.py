"""Small problems for the learner, with posteriors that are known."""

import numpy as np

from lensloop.learners.data.batches import compute_batch_sizes
from lensloop.learners.posterior.stored import Posterior
from lensloop.learners.priors.design import sample_prior_sobol
from lensloop.learners.priors.parameters import Parameter, ParameterSpace
from lensloop.learners.records import Simulations, Task
from lensloop.learners.round import learn_round
from lensloop.learners.settings import LearnerSettings

SIGMA = 0.04
TRUTH = np.array([0.3, -0.2])
SLOPES = np.linalg.qr(np.random.default_rng(0).standard_normal((24, 2)))[0].T / SIGMA
"""With unit noise, these give each parameter an independent posterior of width SIGMA."""
OBSERVED = TRUTH @ SLOPES
BOX = ParameterSpace({name: Parameter(uniform=(-1, 1)) for name in "ab"})


def simulate_linear(theta, rng):
    return theta @ SLOPES + rng.standard_normal((len(theta), SLOPES.shape[1]))


def make_task(observed=OBSERVED, space=BOX, **learner):
    """Score compression alone, unless a test asks for others: each further network costs a compilation."""
    return Task(space, observed, 0, LearnerSettings(**{"compressors": ("score",)} | learner))


def make_simulations(theta, summary, cheap=None):
    summary = summary.reshape(len(theta), -1, summary.shape[-1])
    return Simulations(theta, summary, np.isfinite(summary).all(2).sum(1), cheap)


def simulate_around_truth(count, seed=0, simulate=simulate_linear):
    """What a finished run leaves: a few points over the prior, and the rest near the posterior."""
    rng = np.random.default_rng(seed)
    theta = TRUTH + 3 * SIGMA * rng.standard_normal((count, 2))
    theta[: count // 5] = sample_prior_sobol(BOX, count // 5, rng)
    return make_simulations(theta, simulate(theta, rng))


def fit_final_round(task, done):
    return learn_round(task, done, done.theta[:0], 0, None)


def run_loop(task, simulate, budget):
    """The simulations of a whole run, and its rounds."""
    rng, sizes = np.random.default_rng(1), compute_batch_sizes(budget, 2)
    theta, rounds = sample_prior_sobol(task.space, sizes[0], rng), [None]
    summary = simulate(theta, rng)
    for size in [*sizes[1:], 0]:
        rounds.append(learn_round(task, make_simulations(theta, summary), theta[:0], size, rounds[-1]))
        new = rounds[-1].arrays["proposals"][1]
        theta, summary = np.concatenate([theta, new]), np.concatenate([summary, simulate(new, rng)])
    return make_simulations(theta, summary), rounds[1:]


def draw_samples(record, space=BOX):
    return Posterior(space, record.arrays, record.attrs).sample(20_000)


def is_exact(record, offset=0.5, widths=(0.8, 1.3)):
    """Whether a posterior is that of `simulate_linear` at OBSERVED, to within `offset` σ and these ratios of width."""
    samples = (draw_samples(record) - TRUTH) / SIGMA
    return bool(np.all((abs(samples.mean(0)) < offset) & (widths[0] < samples.std(0)) & (samples.std(0) < widths[1])))
