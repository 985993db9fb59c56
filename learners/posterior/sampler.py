"""The posterior where a grid cannot hold it, by tempered sequential Monte Carlo.

Annealing from the prior finds every mode. Chains move by preconditioned Crank–Nicolson steps about a Student-t fit to
the population, and by differential-evolution jumps (ter Braak 2006), which carry them
between modes so that each ends with its true weight. Where one Student-t fits badly, half the moves are draws from a
mixture of several. It needs no gradient, and so no compilation.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy
from scipy import special

from lensloop.learners.likelihood.ensemble import EnsembleLikelihood
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.numerics.resampling import find_tempering_exponent, resample_systematic
from lensloop.learners.posterior.estimate import PosteriorEstimate, WeightedPoints
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.density import compute_log_prior
from lensloop.learners.priors.design import sample_prior_sobol

CHAIN_COUNT = 1024
ISLAND_COUNT = 4
"""Groups of chains that are never resampled together. R-hat compares them."""
REFERENCE_DEGREES_OF_FREEDOM = 12
TARGET_ACCEPTANCE = 0.3
JUMP_INTERVAL = 4
"""Every so many moves, one is a jump."""
MIXTURE_STEP = 0.45
"""Below this step size the single reference fits badly, and a mixture is used too."""
MAX_COMPONENTS = 12
MAX_STAGES = 200
MAX_R_HAT = 1.01
MIN_EFFECTIVE_SAMPLE_SIZE = 1000
MARGINAL_CELL_COUNT = 48


@dataclass(frozen=True)
class Mixture:
    """An equally weighted mixture of Student-t distributions, one for each k-means cluster of the chains."""

    components: list[GaussianApproximation]

    @classmethod
    def from_states(cls, states: np.ndarray, rng: np.random.Generator) -> Mixture:
        """Cluster the chains.

        Args:
            states: (chain, parameter).
            rng: For the first centres.
        """
        whole, size = GaussianApproximation.from_points(states), states.shape[1]
        count = int(np.clip(len(states) // (12 * size), 2, MAX_COMPONENTS))
        labels = scipy.cluster.vq.vq(states, scipy.cluster.vq.kmeans(states, count, iter=2, rng=rng)[0])[0]
        clusters = [states[labels == label] for label in np.unique(labels)]
        fits = [GaussianApproximation.from_points(c) for c in clusters if len(np.unique(c[:, 0])) > 2 * size + 2]
        return cls([*fits, whole])

    def draw_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (count, parameter).

        Args:
            count: The number of draws.
            rng: The generator.
        """
        means, factors = map(np.array, zip(*((c.mean, c.cholesky_factor) for c in self.components), strict=True))
        chosen, tail = rng.integers(len(means), size=count), REFERENCE_DEGREES_OF_FREEDOM
        draws = rng.standard_normal((count, means.shape[1])) * np.sqrt(tail / rng.chisquare(tail, (count, 1)))
        return means[chosen] + np.matvec(factors[chosen], draws)

    def compute_log_density(self, states: np.ndarray) -> np.ndarray:
        """Compute the log density, (chain,), up to a constant.

        Args:
            states: (chain, parameter).
        """
        parts = [each.compute_student_log_density(states, REFERENCE_DEGREES_OF_FREEDOM) for each in self.components]
        return np.logaddexp.reduce(parts)


@dataclass
class Chains:
    """The chains, whose state is the probit of their position in the prior's box."""

    likelihood: EnsembleLikelihood
    coordinates: Coordinates
    rng: np.random.Generator
    states: np.ndarray
    """(chain, parameter)."""
    log_densities: np.ndarray = field(init=False)
    """(chain, 2): the log prior of the state, and the log likelihood."""
    step: float = 0.7
    move_count: int = 0
    mixture: Mixture | None = None

    def __post_init__(self) -> None:
        self.log_densities = self._evaluate_states(self.states)

    def compute_points(self, states: np.ndarray) -> np.ndarray:
        """Convert states to learning coordinates.

        Args:
            states: (..., parameter).
        """
        low, high = self.coordinates.bounds
        return low + (high - low) * special.ndtr(states)

    def _evaluate_states(self, states: np.ndarray) -> np.ndarray:
        points = self.compute_points(states)
        log_prior = compute_log_prior(self.coordinates, points) - np.vecdot(states, states) / 2
        return np.column_stack([log_prior, self.likelihood.combine_members(self.likelihood(points))])

    def move_chains(self, exponent: float, reference: GaussianApproximation, *, adapt: bool) -> None:
        """Make one Metropolis step for the prior times a power of the likelihood.

        Args:
            exponent: That power.
            reference: The centre and scale of the proposal.
            adapt: Whether to tune the step size.
        """
        count, size = self.states.shape
        self.move_count += 1
        is_local = False
        if self.mixture and self.move_count % 2:
            moved, proposed = np.arange(count), self.mixture.draw_states(count, self.rng)
            log_ratio = self.mixture.compute_log_density(self.states) - self.mixture.compute_log_density(proposed)
        elif self.move_count % JUMP_INTERVAL == 0:
            # One half moves by differences within the other, which keeps the joint update reversible.
            moved, guides = np.split(self.rng.permutation(count), 2)
            first, second = self.states[self.rng.choice(guides, (2, len(moved)))]
            length = np.where(self.rng.random(len(moved)) < 0.5, 1, self.rng.random(len(moved)) / np.sqrt(size))
            proposed, log_ratio = self.states[moved] + length[:, None] * (first - second), np.zeros(len(moved))
        else:
            moved, old, tail = np.arange(count), reference.whiten(self.states), REFERENCE_DEGREES_OF_FREEDOM
            is_local = True
            # A random step suits modes and tails of different widths.
            step = np.minimum(self.step * np.exp(self.rng.uniform(-0.7, 0.7, (count, 1))), 1)
            width = np.sqrt((tail + np.vecdot(old, old)) / self.rng.chisquare(tail + size, count))[:, None]
            new = np.sqrt(1 - step**2) * old + step * width * self.rng.standard_normal(old.shape)
            proposed = reference.mean + new @ reference.cholesky_factor.T
            log_ratio = (tail + size) / 2 * np.log((tail + np.vecdot(new, new)) / (tail + np.vecdot(old, old)))
        log_densities = self._evaluate_states(proposed)
        with np.errstate(invalid="ignore"):
            log_ratio += (log_densities - self.log_densities[moved]) @ [1, exponent]
        is_accepted = np.log(self.rng.random(len(moved))) < log_ratio
        self.states[moved[is_accepted]] = proposed[is_accepted]
        self.log_densities[moved[is_accepted]] = log_densities[is_accepted]
        if adapt and is_local:
            self.step = min(self.step * float(np.exp(is_accepted.mean() - TARGET_ACCEPTANCE)), 2.0)

    def anneal_chains(self, move_count: int) -> list[tuple[float, float, np.ndarray]]:
        """Bring the chains from the prior to the posterior.

        Args:
            move_count: Moves in each stage.

        Returns:
            Each stage's exponent, log evidence and points.
        """
        stages = [(0.0, 0.0, self.compute_points(self.states))]
        islands = np.split(np.arange(len(self.states)), ISLAND_COUNT)
        while (exponent := stages[-1][0]) < 1:
            values = self.log_densities[:, 1]
            rise = find_tempering_exponent(np.zeros(len(values)), values - values.max(), len(values) / 2, 1 - exponent)
            rise = 1 - exponent if len(stages) == MAX_STAGES else rise
            exponent = 1.0 if rise == 1 - exponent else exponent + rise
            log_evidence = stages[-1][1] + special.logsumexp(rise * values) - np.log(len(values))
            picks = np.hstack(
                [i[resample_systematic(special.softmax(rise * values[i]), len(i), self.rng)] for i in islands]
            )
            self.states, self.log_densities = self.states[picks], self.log_densities[picks]
            self._adapt_moves(exponent, move_count)
            stages.append((exponent, log_evidence, self.compute_points(self.states)))
        return stages

    def _fit_references(self) -> GaussianApproximation:
        """Fit the mixture if it is needed, and return the single reference."""
        self.mixture = Mixture.from_states(self.states, self.rng) if self.step < MIXTURE_STEP else None
        return GaussianApproximation.from_points(self.states)

    def _adapt_moves(self, exponent: float, move_count: int) -> None:
        reference = self._fit_references()
        for _ in range(move_count):
            self.move_chains(exponent, reference, adapt=True)

    def draw_samples(self, count: int, thinning: int) -> np.ndarray:
        """Draw from the posterior, after a warm-up.

        Args:
            count: Draws from each chain.
            thinning: Moves between two draws.

        Returns:
            (chain, count, parameter), in learning coordinates.
        """
        self._adapt_moves(1.0, count * thinning // 6)
        reference, draws = self._fit_references(), []
        for _ in range(count):
            for _ in range(thinning):
                self.move_chains(1.0, reference, adapt=False)
            draws.append(self.compute_points(self.states))
        return np.stack(draws, axis=1)


def _compute_diagnostics(draws: np.ndarray) -> tuple[float, float]:
    """Return the worst split R-hat and effective sample size of (chain, draw, parameter).

    Short chains say little one by one, so each island's chains are pooled (Margossian et al. 2024).
    """
    variance = draws.var((0, 1)) + 1e-300
    halves = np.concatenate(
        [half.reshape(ISLAND_COUNT, -1, draws.shape[2]) for half in np.array_split(draws, 2, axis=1)]
    )
    r_hat = np.sqrt(1 + halves.mean(1).var(0, ddof=1) / (halves.var(1).mean(0) + 1e-300)).max()
    effective = len(draws) * np.min(variance / (draws.mean(1).var(0) + 1e-300))
    return float(min(r_hat, 1e3)), float(min(effective, draws[..., 0].size))


def sample_posterior(
    likelihood: EnsembleLikelihood, coordinates: Coordinates, draw_count: int, is_final: bool, rng: np.random.Generator
) -> PosteriorEstimate:
    """Sample the posterior of the ensemble's mixture, and reweight the draws to each member.

    Args:
        likelihood: Of the observation.
        coordinates: Give the prior.
        draw_count: The number of samples of each member. As many are drawn from the mixture for every member.
        is_final: Whether to thin more, and to run longer while R-hat or the effective sample size fails.
        rng: For the whole sampler.
    """
    (low, high), member_count = coordinates.bounds, len(likelihood.log_weights)
    chain_count = CHAIN_COUNT if is_final else CHAIN_COUNT // 2
    start = coordinates.from_theta(rng.permutation(sample_prior_sobol(coordinates.space, chain_count, rng)))
    chains = Chains(
        likelihood, coordinates, rng, special.ndtri(np.clip((start - low) / (high - low), 1e-12, 1 - 1e-12))
    )
    thinning = (4 + len(low) // 2) if is_final else (2 + len(low) // 6)
    stages = chains.anneal_chains(16 + len(low) // 2 if is_final else 6 + len(low) // 2)
    for factor in (1, 4) if is_final else (1,):
        draws = chains.draw_samples(max(4, -(-draw_count * member_count // chain_count)), thinning * factor)
        r_hat, effective = _compute_diagnostics(draws)
        if is_passed := r_hat <= MAX_R_HAT and effective >= MIN_EFFECTIVE_SAMPLE_SIZE:
            break
    method = {"name": "sampler", "r_hat": r_hat, "effective_samples": effective, "passed": is_passed}
    draws = draws.reshape(-1, len(low))
    log_ratio = likelihood(draws)
    log_ratio -= likelihood.combine_members(log_ratio)
    log_evidence = stages[-1][1] + special.logsumexp(log_ratio, axis=1) - np.log(len(draws))
    samples = np.array([draws[resample_systematic(special.softmax(row), draw_count, rng)] for row in log_ratio])
    marginal = samples[..., coordinates.grid_axes]
    edges = np.linspace(marginal.min((0, 1)), marginal.max((0, 1)) + 1e-300, MARGINAL_CELL_COUNT + 1).T
    mass = np.array([np.histogramdd(member, list(edges))[0] for member in marginal]) / draw_count
    return PosteriorEstimate(
        samples, edges, mass, log_evidence, _weight_stages(likelihood, stages, log_evidence), method
    )


def _weight_stages(
    likelihood: EnsembleLikelihood, stages: list[tuple[float, float, np.ndarray]], log_evidence: np.ndarray
) -> WeightedPoints:
    """Weight every stage's points as draws from the mixture of all stages (Veach & Guibas 1995)."""
    exponents, log_normalisers, visited = zip(*stages, strict=True)
    log_likelihood = likelihood(np.concatenate(visited))
    tempered = np.outer(exponents, likelihood.combine_members(log_likelihood)) - np.array(log_normalisers)[:, None]
    extent = np.repeat([0.1 * points.std(0) for points in visited], len(visited[0]), axis=0)
    log_prior_mass = -special.logsumexp(tempered, axis=0) - np.log(len(visited[0]))
    return WeightedPoints(np.concatenate(visited), extent, log_prior_mass, log_likelihood - log_evidence[:, None])
