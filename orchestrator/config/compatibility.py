"""Whether two configs describe the same simulator, so that their results may be mixed."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.schema.simulator import BuiltInSettings, ExecutionSettings
from lensloop.simulators.settings import DEFAULT_SPECTRUM, RenderSettings, SummarySettings
from lensloop.simulators.versions import get_model_version


def describe_simulator_changes(old: ResolvedConfig, new: ResolvedConfig) -> list[str]:
    """Describe how `old` and `new` differ in the first stage, which makes maps or the data vector."""
    other_stage_files = {*old.summary_files, *old.cheap_files}
    changes = _describe_differences(
        _get_simulator_settings(old, "simulator"), _get_simulator_settings(new, "simulator")
    )
    changes += _describe_derived_changes(old, new)
    changes += _describe_survey_changes(old, new)
    names = [name for name in old.sources.hashes if name not in other_stage_files]
    return changes + _describe_file_changes(old, new, names, "simulator")


def describe_cheap_simulator_changes(old: ResolvedConfig, new: ResolvedConfig) -> list[str]:
    """Describe how the cheap simulators of `old` and `new` differ, except in files shared with the expensive one."""
    key = "cheap_simulator"
    old_value, new_value = (
        _get_simulator_settings(resolved, key) | _get_summary_settings(resolved, key) for resolved in (old, new)
    )
    return (
        _describe_differences(old_value, new_value) + _describe_file_changes(old, new, old.cheap_files, key)
        if old.config.cheap_simulator
        else []
    )


def describe_summary_changes(old: ResolvedConfig, new: ResolvedConfig) -> list[str]:
    """Describe how `old` and `new` differ in the summary stage, which turns maps into the data vector."""
    changes = _describe_differences(_get_summary_settings(old, "simulator"), _get_summary_settings(new, "simulator"))
    return changes + _describe_file_changes(old, new, old.summary_files, "summary")


def _describe_derived_changes(old: ResolvedConfig, new: ResolvedConfig) -> list[str]:
    """Describe the derived parameters that the simulator would receive with other values."""
    old_value, new_value = (
        {
            f"parameters.{name}.derived": "".join(text.split())
            for name, text in space.expressions.items()
            if name not in space.report_only and not (name == "s_8" and space.has_s_8)
        }
        for space in (old.config.space, new.config.space)
    )
    if not isinstance(new.config.simulator, BuiltInSettings):
        # A user's simulator has run without an added parameter, and fails visibly if it needs a removed one.
        shared_keys = [key for key in old_value if key in new_value and new.config.simulator]
        old_value, new_value = ({key: value[key] for key in shared_keys} for value in (old_value, new_value))
    return _describe_differences(old_value, new_value)


def _get_simulator_settings(resolved: ResolvedConfig, key: str) -> dict[str, Any]:
    config, table = resolved.config, resolved.config.simulators.get(key)
    settings: dict[str, Any] = {f"parameters.{name}": value for name, value in config.space.fixed.items()}
    if table:
        settings |= _flatten_settings(
            key, table.model_dump(exclude={*ExecutionSettings.model_fields, "files", "summarise", "suite"})
        )
    if isinstance(table, BuiltInSettings):
        settings[f"the version of the {key} model"] = get_model_version(resolved.versions, table.model)
        settings["the version of pyccl"] = resolved.versions["pyccl"]
        settings[f"{key}.spectrum"] = spectrum = table.spectrum or DEFAULT_SPECTRUM
        settings[f"{key}.full_sky"] = bool(table.full_sky)
        settings["the version of CAMB"] = resolved.versions["camb"] if spectrum == "hmcode" else None
    return settings


def _describe_survey_changes(old: ResolvedConfig, new: ResolvedConfig) -> list[str]:
    """Describe the survey arrays that differ by more than round-off, which depends on the processor's vector units."""

    def is_unchanged(name: str) -> bool:
        if name not in old.survey or name not in new.survey:
            return False
        old_values, new_values = old.survey[name][1], new.survey[name][1]
        rtol = 1e-5 if old_values.dtype == np.float32 else 1e-10
        return old_values.shape == new_values.shape and np.allclose(old_values, new_values, rtol, 1e-300)

    return [f"the survey's {name} changed" for name in old.survey | new.survey if not is_unchanged(name)]


def _get_summary_settings(resolved: ResolvedConfig, key: str) -> dict[str, Any]:
    config, table = resolved.config, resolved.config.simulators.get(key)
    if not isinstance(table, RenderSettings):
        return {f"{key}.summarise": table and table.summarise}
    return _flatten_settings("summaries", (config.summaries or SummarySettings()).model_dump())


def _flatten_settings(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: list(value) if isinstance(value, tuple) else value}
    return {
        name: leaf for part, inner in value.items() for name, leaf in _flatten_settings(f"{key}.{part}", inner).items()
    }


def _describe_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def describe_change(key: str) -> str:
        old_value, new_value = old.get(key), new.get(key)
        old_text, new_text = ("nothing" if value is None else repr(value) for value in (old_value, new_value))
        return f"{key} changed from {old_text} to {new_text}"

    return [describe_change(key) for key in old | new if old.get(key) != new.get(key)]


def _describe_file_changes(old: ResolvedConfig, new: ResolvedConfig, names: Iterable[str], stage: str) -> list[str]:
    """Describe the changes to the required files among `names`, and to the dependencies of `stage`."""
    digests = {name: old.sources.hashes[name] for name in names if name not in old.sources.optional}
    digests |= old.sources.dependencies.get(stage, {})
    return [f"the file {name} changed" for name, digest in digests.items() if new.sources.is_changed(name, digest)]
