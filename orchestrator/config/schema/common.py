"""Limits, value types and the base class that the tables share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, Strict

MAX_SIMULATIONS = 1_000_000
MAX_WORKERS = 100_000

Number = Annotated[float, Strict()]
PositiveNumber = Annotated[float, Strict(), Field(gt=0)]
Count = Annotated[int, Strict(), Field(ge=0, le=MAX_SIMULATIONS)]
GpuCount = Annotated[float, Strict(), Field(ge=0)]


class Table(BaseModel):
    """An immutable table that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
