"""The inputs and the output of a round. Imports neither SciPy nor JAX."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.learners.settings import AcquisitionSettings, LearnerSettings

type LabelledArray = tuple[tuple[str, ...], np.ndarray]
"""Dimension names and values, in the form that xarray accepts."""


@dataclass(frozen=True)
class Task:
    """The inference problem of a run: prior, observation, seed and settings."""

    space: ParameterSpace
    observed: np.ndarray
    """The observed data vector, (feature,)."""
    seed: int
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    acquisition: AcquisitionSettings = field(default_factory=AcquisitionSettings)
    simulation_seconds: float = 0.0
    """The declared cost of one simulation, which determines the number of tuning trials."""
    covariance: np.ndarray | None = None
    """An approximate covariance of the data vector, (feature, feature)."""
    matched_seed: int | None = None
    """The seed that several of the run's points may share; None if each needs its own."""
    candidates: np.ndarray | None = None
    """The only rows of `theta` that may be proposed, each at most once: (candidate, parameter)."""
    cheap_ratio: int = 0
    """Cheap simulations for each expensive one. The first proposals of a batch go to the expensive simulator."""
    fast_draws: int = 1
    """How many values of the fast parameters each simulation gets."""


@dataclass(frozen=True)
class Simulations:
    """The finished rows that a round learns from, in the store's order."""

    theta: np.ndarray
    """(simulation, parameter), with the columns of `ParameterSpace.names`."""
    summary: np.ndarray
    """(simulation, realisation, feature). Entries past a row's `realisations` are ignored."""
    realisations: np.ndarray
    """(simulation,): the number of realisations; 0 for a failed simulation."""
    cheap: np.ndarray | None = None
    """(simulation,) of bool: the rows from a cheaper simulator, if the run has one."""
    seeds: np.ndarray | None = None
    """(simulation,); -1 where the seed is unknown. Left out, every row has its own."""
    fast: np.ndarray | None = None
    """(simulation, realisation, fast parameter), with the columns of `ParameterSpace.fast`. Where it is NaN or left
    out, the value in `theta` holds for every realisation."""

    def get_fidelity_mask(self, *, cheap: bool) -> np.ndarray:
        """Return which simulations have a given fidelity: (simulation,) of bool.

        Args:
            cheap: True selects the cheap simulator's rows, and False the main simulator's.
        """
        return (np.zeros(len(self.theta), bool) if self.cheap is None else self.cheap) == cheap


@dataclass(frozen=True)
class Record:
    """A round's result in its stored form: numeric arrays, and attributes that are valid JSON."""

    arrays: dict[str, LabelledArray]
    attrs: dict[str, Any]
