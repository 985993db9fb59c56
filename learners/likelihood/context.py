"""The simulations around one posterior, and the best ensemble that they can train."""

from dataclasses import dataclass, replace

import numpy as np

from lensloop.learners.compressors.crossfit import CrossFit, cross_fit_compressor, transfer_cross_fit
from lensloop.learners.data.batches import compute_min_simulation_count
from lensloop.learners.data.emulator import CovarianceEstimator, DataFit, Emulator, fit_data, fit_emulators
from lensloop.learners.data.mean_model import MeanModel
from lensloop.learners.data.preparation import Screening, prepare_training_set
from lensloop.learners.data.repeated_noise import regroup_repeated_noise
from lensloop.learners.data.standardisation import Standardiser
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.likelihood.baseline import Baseline, fit_baseline
from lensloop.learners.likelihood.corrections import MemberTrainer
from lensloop.learners.likelihood.ensemble import Ensemble, Member
from lensloop.learners.likelihood.selection import (
    ContrastiveValidationSet,
    is_significantly_better,
    list_compressor_candidates,
)
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.records import Simulations, Task


@dataclass(frozen=True)
class LearnedModel:
    """A compressor, and the members trained on its summaries."""

    cross_fit: CrossFit
    trainer: MemberTrainer
    trained: tuple[Member, ...] = ()
    """The first members, or all of them, after `MemberTrainer.train_member`."""

    @property
    def baseline(self) -> Baseline:
        """The Student-t members."""
        return self.trainer.baseline

    @property
    def validation(self) -> Ensemble:
        """The ensemble whose member k has not seen fold k."""
        untrained = self.baseline.validation.members[len(self.trained) :]
        return replace(self.baseline.validation, members=[*self.trained, *untrained])

    @property
    def ensemble(self) -> Ensemble:
        """The ensemble for the observation. A network keeps the mean on whose residuals it was trained."""
        pairs = zip(self.validation.members, self.baseline.ensemble.members, strict=True)
        members = [member if member.network else replace(member, mean=whole.mean) for member, whole in pairs]
        return replace(self.baseline.ensemble, members=members)

    def train_members(self, count: int, rng: np.random.Generator, start: LearnedModel | None = None) -> LearnedModel:
        """Train the first members, where they are not trained yet.

        Args:
            count: How many.
            rng: For the networks.
            start: A model whose networks' weights training starts from.
        """
        folds = range(len(self.trained), count)
        new = [self.trainer.train_member(fold, rng, start.trained[fold] if start else None) for fold in folds]
        return replace(self, trained=(*self.trained, *new))

    def compute_scores(self, validation_set: ContrastiveValidationSet) -> np.ndarray:
        """Score each simulation, in nats; NaN where its member would still need its network.

        Args:
            validation_set: Held-out simulations of this model's training set.
        """
        scores = validation_set.compute_scores(self.validation, self.cross_fit.summaries)
        is_final = (validation_set.fold < len(self.trained)) | (not any(member.network for member in self.trained))
        return np.where(is_final, scores, np.nan)


def is_better_model(scores: np.ndarray, reference_scores: np.ndarray) -> bool:
    """Apply `is_significantly_better` to the simulations that both models have scored.

    Args:
        scores: From `LearnedModel.compute_scores`.
        reference_scores: The same, of another model.
    """
    is_scored = np.isfinite(scores + reference_scores)
    return is_significantly_better(scores[is_scored], reference_scores[is_scored])


@dataclass(frozen=True)
class TrainingContext:
    """A training set, and the Gaussian model of its uncompressed data."""

    task: Task
    screening: Screening
    data_fit: DataFit
    covariance: CovarianceEstimator
    emulators: list[Emulator]
    cheap: TrainingContext | None = None
    """The same for the cheap simulator's rows."""

    @property
    def training(self) -> TrainingSet:
        """The simulations."""
        return self.data_fit.model.training

    @property
    def coordinates(self) -> Coordinates:
        """The learning coordinates."""
        return Coordinates(self.task.space)

    @classmethod
    def from_simulations(
        cls, task: Task, simulations: Simulations, posterior_gaussian: GaussianApproximation
    ) -> TrainingContext:
        """Screen the simulations, and fit their mean and covariance.

        Args:
            task: The question, with the settings in force.
            simulations: All finished rows.
            posterior_gaussian: Where the posterior was last seen.
        """
        points = Coordinates(task.space).from_theta(simulations.theta)
        is_successful = (simulations.realisations > 0) & np.isfinite(points).all(1)
        expensive, cheap = (
            np.flatnonzero(is_successful & simulations.get_fidelity_mask(cheap=c)) for c in (False, True)
        )

        def build_context(indices: np.ndarray, units: Standardiser | None = None) -> TrainingContext | None:
            training, screening = prepare_training_set(task, simulations, indices, posterior_gaussian, units)
            if not np.ptp(training.data, axis=0).any():
                return None
            approximate = task.covariance
            if approximate is not None:
                typical = np.average(training.data, axis=0, weights=training.row_weight)
                approximate = training.standardiser.transform_covariance(approximate, typical)
            fit = fit_data(training, approximate)
            if simulations.seeds is not None and (
                groups := regroup_repeated_noise(fit, simulations.seeds[training.indices] < 0)
            ):
                count = int(np.sum(groups.seed_sizes > training.groups.seed_sizes))
                training, screening = replace(training, groups=groups), replace(screening, repeated_noise_count=count)
                fit = fit_data(training, approximate)
            covariance = CovarianceEstimator.from_noise(training, fit.noise, approximate, search=True)
            return cls(task, screening, fit, covariance, fit_emulators(fit, covariance))

        context = build_context(expensive)
        assert context, "the standardiser refuses data that never vary"
        if len(cheap) < compute_min_simulation_count(len(task.learner.members)):
            return context
        return replace(context, cheap=build_context(cheap, context.training.standardiser))

    def list_compressors(self) -> list[str]:
        """List the compressors worth trying, the likeliest first."""
        return list_compressor_candidates(self.data_fit, self.covariance, self.task.learner)

    def fit_baseline(self, compressor: str, rng: np.random.Generator) -> LearnedModel:
        """Fit a compressor and the Student-t members, and train no network yet.

        Args:
            compressor: Its name.
            rng: For the compressor.
        """
        settings = self.task.learner
        cross_fit = cross_fit_compressor(compressor, self.data_fit, self.emulators, settings, rng)
        baseline = fit_baseline(self.data_fit.model, cross_fit.summaries, settings.members)
        return LearnedModel(cross_fit, MemberTrainer(self.training, cross_fit.summaries, baseline, settings))

    def select_model(self, compressor: str | None, rng: np.random.Generator) -> tuple[LearnedModel, dict[str, float]]:
        """Train the ensemble on the first compressor that no later one clearly beats.

        Args:
            compressor: The only one to try, if it is still a candidate.
            rng: For all training.

        Returns:
            The model, and each compressor's held-out score, in nats.
        """
        names = self.list_compressors()
        validation_set = ContrastiveValidationSet.draw_samples(self.training, self.coordinates, rng)
        best, means = None, {}
        for name in [compressor] if compressor in names else names:
            model = self.fit_baseline(name, rng).train_members(1, rng)
            scores = model.compute_scores(validation_set)
            means[name] = float(np.nansum(scores) / max(np.isfinite(scores).sum(), 1))
            if best is None or is_better_model(scores, best[1]):
                best = model, scores
        assert best
        return best[0].train_members(self.training.fold_count, rng), means

    def correct_cheap_model(self, cheap: LearnedModel, rng: np.random.Generator) -> LearnedModel:
        """Refit a model of the cheap rows to the expensive ones.

        The cheap rows give the compressor, the shape of the mean, and the networks' first weights. The expensive rows
        set what the posterior rests on: the offset of that mean, and the noise. So a wrong cheap model costs only
        information, and the held-out expensive rows show it.

        Args:
            cheap: Fitted in the context `self.cheap`.
            rng: For the networks.
        """
        training, settings, source = self.training, self.task.learner, cheap.baseline.fit.model
        model = MeanModel(training, source.basis, source.log_noise_scale)
        cross_fit = transfer_cross_fit(cheap.cross_fit, model)
        baseline = fit_baseline(model, cross_fit.summaries, settings.members, cheap.baseline.ensemble)
        assisted = LearnedModel(cross_fit, MemberTrainer(training, cross_fit.summaries, baseline, settings))
        return assisted.train_members(training.fold_count, rng, cheap)
