"""The `[learner]` and `[acquisition]` tables of a config."""

import difflib
import pkgutil
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lensloop.learners.errors import LearnerError

MEMBERS = {
    "mixture": "lensloop.learners.networks.densities:MixtureDensity",
    "flow": "lensloop.learners.networks.densities:build_autoregressive_flow",
}
COMPRESSORS = {
    "none": "lensloop.learners.compressors.linear:fit_identity",
    "score": "lensloop.learners.compressors.linear:fit_score",
    "covariance": "lensloop.learners.compressors.quadratic:fit_covariance_score",
    "robust": "lensloop.learners.compressors.robust:fit_robust_score",
    "mse": "lensloop.learners.compressors.neural:fit_mse",
    "vmim": "lensloop.learners.compressors.neural:fit_vmim",
}
EXPECTED_GAIN = "expected_gain"
"""The default rule. It chooses seeds as well as points, and leaves a part of each batch to the rule named here."""
RULES = {
    EXPECTED_GAIN: "lensloop.learners.acquisition.rules:complete_default_batch",
    "disagreement": "lensloop.learners.acquisition.rules:acquire_by_disagreement",
    "posterior": "lensloop.learners.acquisition.rules:acquire_from_posterior",
    "tempered": "lensloop.learners.acquisition.rules:acquire_from_tempered",
    "prior": "lensloop.learners.acquisition.rules:acquire_from_prior",
}


def resolve_component(name: str, built_in: dict[str, str]) -> Any:
    """Import an ensemble member, a compressor or an acquisition rule.

    Args:
        name: A key of `built_in`, or a user's `package.module:function`.
        built_in: The registry of that kind of component: `MEMBERS`, `COMPRESSORS` or `RULES`.

    Raises:
        LearnerError: If the import fails.
    """
    try:
        return pkgutil.resolve_name(built_in.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise LearnerError(
            f"{name!r} cannot be imported ({error}); install its module in the learner's environment"
        ) from error


def require_user_components(learner: LearnerSettings, acquisition: AcquisitionSettings) -> None:
    """Import the user's components, so that an invalid name is reported before any simulation.

    Args:
        learner: The settings that name the members and compressors.
        acquisition: The settings that name the rule.

    Raises:
        LearnerError: If an import fails.
    """
    for name in (*learner.members, *learner.compressors, acquisition.rule):
        if ":" in name:
            resolve_component(name, {})


def _make_name_validator(built_in: dict[str, str]) -> AfterValidator:
    def validate_name(name: str) -> str:
        if ":" not in name and name not in built_in:
            matches = difflib.get_close_matches(name.lower(), built_in, 1)
            suggestion = f" (did you mean {matches[0]!r}?)" if matches else ""
            raise ValueError(
                f"{name!r} is unknown{suggestion}; expected {', '.join(built_in)} or 'package.module:function'"
            )
        return name

    return AfterValidator(validate_name)


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Hyperparameters(_FrozenModel):
    """The settings that tuning may change. The field names are stored keys."""

    width: Annotated[int, Field(ge=4, le=1024)] = 48
    """Hidden units in each layer of the networks."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.05
    radius: Annotated[float, Field(ge=1)] = 12.0
    """The distance from the posterior, in σ, at which a simulation's weight is 0.5."""
    spare_summaries: Annotated[int, Field(ge=0, le=30)] = 1
    """Number of summaries beyond one per parameter. They capture the curvature of the mean."""


class MapNetworkSettings(_FrozenModel):
    """`[learner.cnn]`: the network of the summary "cnn"."""

    architecture: Literal["small", "resnet18"] = "small"
    loss: Literal["mse", "vmim"] = "mse"
    steps: Annotated[int, Field(ge=1, le=10**7)] = 1500
    """Optimiser steps from random weights. Later rounds scale this by the fraction of new simulations."""
    batch: Annotated[int, Field(ge=8, le=4096)] = 32
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The peak learning rate. The default depends on `architecture`."""
    folds: Annotated[int, Field(ge=2, le=10)] = 2
    """Number of networks. Each compresses the fold of simulations that it was not trained on."""


class LearnerSettings(Hyperparameters):
    """`[learner]`: the settings of the likelihood fit. Tuning starts from these hyperparameters."""

    members: Annotated[
        tuple[Annotated[str, _make_name_validator(MEMBERS)], ...], Field(min_length=4, max_length=32)
    ] = (
        "mixture",
        "mixture",
        "flow",
        "flow",
    )
    """The kind of each ensemble member. Each member holds out one fold of the simulations."""
    compressors: Annotated[tuple[Annotated[str, _make_name_validator(COMPRESSORS)], ...], Field(min_length=1)] = tuple(
        COMPRESSORS
    )
    """The candidate compressors, of which one is selected by validation score."""
    trials: Annotated[int, Field(ge=0, le=200)] | None = None
    """Tuning trials per round. The default depends on the declared cost of a simulation."""
    parameters_of_interest: tuple[str, ...] = ()
    """Those whose error decides convergence, and steers the acquisition. By default Ωm and S8, or else all."""
    cnn: MapNetworkSettings = MapNetworkSettings()
    frozen: bool = False
    """Whether the compressors are fitted around the previous round's mock, independently of the observation."""


class AcquisitionSettings(_FrozenModel):
    """`[acquisition]`: the selection of the next batch."""

    rule: Annotated[str, _make_name_validator(RULES)] = EXPECTED_GAIN
    exploration: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The fraction of each batch that is drawn from the prior."""
