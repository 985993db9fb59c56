"""`[observation]`."""

from typing import Self

from pydantic import Field, model_validator

from lensloop.orchestrator.config.schema.common import Number
from lensloop.simulators.observation.settings import CatalogueSettings


class ObservationSettings(CatalogueSettings):
    """The observed data: shear maps, a catalogue, a data vector or a mock."""

    vector: str | None = None
    mock: dict[str, Number] | None = None
    feature_names: tuple[str, ...] | str | None = Field(default=None, exclude_if=lambda names: names is None)
    """One name for each feature of a user's simulator or suite, or a text file with one in each line."""
    survey_only: bool = False
    """The catalogue gives the footprint and the noise, and a mock replaces its shear."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.survey_only and not (self.catalogue and self.mock is not None):
            raise ValueError("survey_only needs both catalogue and mock; add them, or remove it")
        if (
            sum(given is not None for given in (self.shear, self.catalogue, self.vector, self.mock))
            != 1 + self.survey_only
        ):
            raise ValueError("give exactly one of shear, catalogue, vector and mock")
        if (self.flip_e1 or self.flip_e2 or self.trust_signs) and not (self.shear or self.catalogue):
            raise ValueError("flip_e1, flip_e2 and trust_signs apply only to shear and catalogue; remove them")
        return self
