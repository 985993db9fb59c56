"""`[simulator.slurm]`."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, Strict, field_validator, model_validator

from lensloop.orchestrator.config.schema.common import MAX_WORKERS, Table

_PositiveCount = Annotated[int, Strict(), Field(ge=1)]
_RESERVED_OPTIONS = (
    *("array", "chdir", "cluster", "clusters", "error", "job-name", "output", "requeue", "test-only", "wait", "wrap"),
    *("nodes", "ntasks", "time"),
)
"""With the first group the executor could not follow the job. The second has keys."""


class SlurmSettings(Table):
    """The job of one simulation."""

    time: str
    """The time limit of one job, as sbatch reads it."""
    nodes: _PositiveCount = 1
    ranks: _PositiveCount | None = None
    """On all nodes together; by default, one for each node."""
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    options: tuple[str, ...] = ()
    """More arguments of sbatch."""
    max_jobs: Annotated[_PositiveCount, Field(le=MAX_WORKERS)] = 16
    """Of this run in the queue, running ones included."""
    poll_seconds: Annotated[float, Strict(), Field(ge=0.1)] = 30

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, value: Any) -> str:
        # sbatch reads 12:00 as twelve minutes, which a user rarely means.
        if not re.fullmatch(r"\d+-\d+(:\d\d){0,2}|\d+:\d\d:\d\d", text := str(value)) or not text.strip("0:-"):
            raise ValueError(f'{value!r} is no time limit; expected "HOURS:MM:SS" or "DAYS-HOURS:MM:SS", above zero')
        return text

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if self.ranks and self.ranks < self.nodes:
            raise ValueError(f"ranks = {self.ranks} counts all nodes' ranks; expected at least nodes = {self.nodes}")
        for option in self.options:
            if not (match := re.fullmatch(r"--([a-z][a-z-]+)(=.*)?", option)):
                raise ValueError(f'options: {option!r} is no long option; write "--NAME" or "--NAME=VALUE"')
            if match[1] in _RESERVED_OPTIONS:
                raise ValueError(f"options: lensloop controls --{match[1]}; remove it")
        return self
