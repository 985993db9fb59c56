"""`[parameters]`, `[learner]` and `[acquisition]`, which extend the learner's own settings."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Discriminator, Field, Strict, Tag

from lensloop.learners.priors.parameters import Parameter
from lensloop.learners.settings import AcquisitionSettings, LearnerSettings
from lensloop.orchestrator.config.schema.common import GpuCount, Number

ParameterEntry = Annotated[
    Annotated[Parameter, Tag("<prior>")] | Annotated[Number, Tag("<fixed>")],
    Discriminator(lambda entry: "<prior>" if isinstance(entry, Mapping | Parameter) else "<fixed>"),
]


FeatureSelector = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class AcquisitionTable(AcquisitionSettings):
    """The learner's acquisition settings, and the file that limits its proposals."""

    candidates: str | None = None


class LearnerProcessSettings(LearnerSettings):
    """The learner's settings, the features that it is given, and the resources of its process."""

    features: tuple[FeatureSelector, ...] = Field(default=(), exclude_if=lambda selectors: not selectors)
    cpus: Annotated[int, Strict(), Field(ge=1)] = 1
    gpus: GpuCount = 0
    covariance: str | None = None
    """The file of an approximate covariance of the data vector."""
