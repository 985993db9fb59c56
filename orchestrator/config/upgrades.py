"""Keys of a built-in simulator whose default has changed. A store keeps the value that it was made with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.schema.simulator import BuiltInSettings

RELEASED_DEFAULTS: dict[str, Any] = {"spectrum": "halofit", "full_sky": True}
"""What release 0.1.0 did, by the key that now selects it. Each key is None in a config that omits it."""
_TABLE_KEYS = ("simulator", "cheap_simulator")


def add_released_defaults(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored config `tables` with `RELEASED_DEFAULTS` for the keys that its release did not have."""
    built_in_keys = [key for key in _TABLE_KEYS if "model" in (tables.get(key) or {})]
    return {**tables, **{key: RELEASED_DEFAULTS | tables[key] for key in built_in_keys}}


def inherit_omitted_settings(new: ResolvedConfig, old: ResolvedConfig) -> ResolvedConfig:
    """Return `new` with the values of a store's config `old` for the keys of `RELEASED_DEFAULTS` that it omits."""
    tables = {}
    for key, table in new.config.simulators.items():
        old_table = old.config.simulators.get(key, old.config.simulator)
        if isinstance(table, BuiltInSettings) and isinstance(old_table, BuiltInSettings):
            omitted = [name for name in RELEASED_DEFAULTS if getattr(table, name) is None]
            tables[key] = table.model_copy(update={name: getattr(old_table, name) for name in omitted})
    return dataclasses.replace(new, config=new.config.model_copy(update=tables))
