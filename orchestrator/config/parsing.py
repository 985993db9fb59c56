"""Read and validate a config's TOML."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lensloop.learners.priors.parameters import Parameter
from lensloop.orchestrator.config.messages import format_validation_error
from lensloop.orchestrator.config.schema.common import Table
from lensloop.orchestrator.config.schema.inference import ParameterEntry
from lensloop.orchestrator.config.schema.root import Config
from lensloop.orchestrator.errors import InputError

MAX_CONFIG_BYTES = 2**20


def read_config_text(path: Path) -> str:
    """Return the text of the config file at `path`, or raise `InputError`."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MB, too large for a config; name a TOML file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a TOML config, or make one with `lensloop init`") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def parse_config(content: str | Mapping[str, Any]) -> Config:
    """Validate `content`, which is TOML text or its parsed tables, or raise `InputError`."""
    try:
        return Config.model_validate(tomllib.loads(content) if isinstance(content, str) else content)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}") from None
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


class _ParameterEntries(Table):
    parameters: dict[str, ParameterEntry]


def parse_parameter_entries(entries: Mapping[str, Any]) -> dict[str, Parameter | float]:
    """Validate `entries`, which are part of a `[parameters]` table, one by one, or raise `InputError`."""
    try:
        return _ParameterEntries.model_validate({"parameters": entries}).parameters
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
