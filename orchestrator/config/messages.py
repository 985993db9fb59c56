"""Turn a failed validation into one message that names the key."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from lensloop.orchestrator.config.schema.root import Config
from lensloop.orchestrator.config.schema.simulator import SIMULATOR_KINDS
from lensloop.orchestrator.errors import format_suggestion

_EXPECTED_TYPES = {
    "tuple_type": "should be a list",
    "model_type": "should be a table",
    "dict_type": "should be a table",
}


def format_validation_error(error: ValidationError) -> str:
    """Return one line for the most informative of the faults in `error`."""
    # A misspelt key also leaves the correct one missing, and the misspelling is the cause.
    return _format_details(min(error.errors(), key=lambda details: details["type"] != "extra_forbidden"))


def _format_details(details: Mapping[str, Any]) -> str:
    location, error_type, value = details["loc"], details["type"], details["input"]
    if error_type == "kind" and isinstance(value, Mapping) and not value.keys() & SIMULATOR_KINDS:
        valid_keys = _list_valid_keys(location)
        if unknown_keys := [key for key in value if key not in valid_keys]:
            location, error_type = (*location, unknown_keys[0]), "extra_forbidden"
    # Parts in angle brackets are the tags of unions.
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location if str(part)[:1] != "<")[1:]
    if error_type == "extra_forbidden":
        valid_keys = _list_valid_keys(location[:-1])
        if location[-1] in valid_keys:
            return f"{key} does not apply to this kind of simulator; remove it"
        return f"unknown key {key}; {format_suggestion(str(location[-1]), valid_keys)}"
    if error_type == "missing":
        return f"{key} is missing; add it"
    if error_type in ("value_error", "kind"):
        return f"{key}: {details['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    if "<fixed>" in location:
        return f"{key} is {value!r}; give a finite number, or a prior such as {{ uniform = [0.1, 0.8] }}"
    return f"{key} {_EXPECTED_TYPES.get(error_type) or details['msg'].partition(' ')[2]}; it is {value!r:.80}"


def _list_valid_keys(location: Sequence[Any]) -> list[str]:
    """Return the keys that the table at `location` in the config may have."""
    models: list[type[BaseModel]] = [Config]
    for part in location:
        fields = [model.model_fields[part] for model in models if part in model.model_fields]
        models = [model for field in fields for model in _find_models(field.annotation)] or models
    return list(dict.fromkeys(key for model in models for key in model.model_fields))


def _find_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _find_models(argument)
