"""Convert the Python objects of a dict config to the plain values that a TOML file would hold."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.orchestrator.config.distributions import convert_distribution, is_distribution
from lensloop.orchestrator.config.resolved import prefix_errors
from lensloop.orchestrator.errors import InputError
from lensloop.simulators.user.sandbox.in_memory import serialize_function

ARRAY_KEYS = {"observation.vector", "learner.covariance", "acquisition.candidates"}
"""Keys that name a file of numbers, and take an array or a list in its place."""
MAP_KEYS = {"observation.shear", "survey.counts", "survey.mask", "survey.redshifts"}
"""Keys that name one or more files, and take an array in place of each."""
FUNCTION_KEYS = {f"{table}.{key}" for table in ("simulator", "cheap_simulator") for key in ("python", "summarise")}


@dataclass
class ValueConverter:
    """Converts one config. Each array becomes a file in `directory`, so that the file readers validate it."""

    directory: Path
    functions: dict[str, bytes] = field(default_factory=dict)
    """Pickles, by the config value that stands for each."""
    array_labels: dict[str, str] = field(default_factory=dict)
    """By the path of an array's file, the text that stands for it in the store and in messages."""

    def convert_value(self, value: Any, key: str = "") -> Any:
        """Return `value`, which is at the dotted `key` of the config, as tables, lists, numbers and strings."""
        if isinstance(value, Mapping):
            return self._convert_table(value, key)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if key.startswith("parameters.") and is_distribution(value):
            with prefix_errors(key):
                return convert_distribution(value)
        if key in FUNCTION_KEYS and callable(value):
            with prefix_errors(key):
                target, payload = serialize_function(value)
            self.functions[target] = payload
            return target
        is_array, is_list = hasattr(value, "__array__"), isinstance(value, Sequence) and not isinstance(value, str)
        if (key in ARRAY_KEYS and (is_array or is_list)) or (key in MAP_KEYS and is_array and np.ndim(value)):
            return self._save_array(value, key)
        if is_array:
            return np.asarray(value).tolist()
        return [self.convert_value(item, key) for item in value] if is_list else value

    def replace_paths(self, value: Any) -> Any:
        """Return the converted `value`, or a message, with each array's label in place of its temporary path."""
        if isinstance(value, dict):
            return {name: self.replace_paths(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.replace_paths(item) for item in value]
        for path, label in self.array_labels.items() if isinstance(value, str) else ():
            value = value.replace(path, label)
        return value

    def _convert_table(self, table: Mapping[Any, Any], key: str) -> dict[Any, Any]:
        converted = {name: self.convert_value(item, f"{key}.{name}".lstrip(".")) for name, item in table.items()}
        if key.startswith("parameters.") and is_distribution(table.get("prior")):
            prior = converted.pop("prior")
            if "bounds" in prior and "bounds" in converted:
                raise InputError(f"{key}: prior is already truncated to {prior['bounds']}; remove bounds")
            return prior | converted
        return converted

    def _save_array(self, value: Any, key: str) -> str:
        try:
            array = np.ma.filled(np.ma.asarray(value).astype(float, casting="same_kind"), np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"{key} is neither a path nor an array of real numbers: {error}") from None
        path = self.directory / f"{len(self.array_labels)}.npy"
        if key == "acquisition.candidates" and hasattr(value, "columns"):
            path = path.with_suffix(".csv")  # The columns of a DataFrame are matched by name.
            value.to_csv(path, index=False)
        else:
            np.save(path, array)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        self.array_labels[str(path)] = f"<array {'x'.join(map(str, array.shape))} {digest}>"
        return str(path)
