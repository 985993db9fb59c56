"""Convert a resolved config to and from its record in a store, `configs/N`."""

import hashlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.learners.records import LabelledArray
from lensloop.orchestrator.config.parsing import parse_config
from lensloop.orchestrator.config.resolved import ResolvedConfig
from lensloop.orchestrator.config.upgrades import add_released_defaults
from lensloop.simulators.user.sources import Sources


def decode_config_record(arrays: Mapping[str, LabelledArray], attrs: Mapping[str, Any]) -> ResolvedConfig:
    """Return the config that a record's `arrays` and `attrs` hold, whichever release wrote them."""
    sources = Sources(
        str(Path(attrs["path"]).parent),
        attrs["hashes"],
        arrays["bundle"][1].tobytes(),
        tuple(attrs.get("optional_files", ())),
        attrs.get("dependencies", {}),
    )
    return ResolvedConfig(
        parse_config(add_released_defaults(attrs["config"])),
        attrs["path"],
        attrs["text"],
        sources if "optional_files" in attrs else sources.with_bundle_hashed(),
        tuple(attrs["summary_files"]),
        tuple(attrs["cheap_files"]),
        {name.removeprefix("survey_"): array for name, array in arrays.items() if name.startswith("survey_")},
        arrays["observed"][1] if "observed" in arrays else None,
        attrs["feature_names"] and tuple(attrs["feature_names"]),
        attrs["versions"],
        attrs.get("memory_gb"),
        arrays["observed_map"][1] if "observed_map" in arrays else None,
        attrs.get("facts", {}),
        covariance=arrays["covariance"][1] if "covariance" in arrays else None,
        candidates=arrays["candidates"][1] if "candidates" in arrays else None,
        suite=attrs.get("suite", {}),
    )


def encode_config_record(resolved: ResolvedConfig) -> tuple[dict[str, LabelledArray], dict[str, Any]]:
    """Return the arrays and the JSON attributes that represent `resolved`."""
    arrays = {f"survey_{name}": array for name, array in resolved.survey.items()}
    arrays["bundle"] = (("byte",), np.frombuffer(resolved.sources.bundle, np.uint8))
    if resolved.observed is not None:
        arrays["observed"] = (("feature",), resolved.observed)
    if resolved.observed_map is not None:
        arrays["observed_map"] = (("bin", "map_y", "map_x"), resolved.observed_map)
    if resolved.covariance is not None:
        arrays["covariance"] = (("feature", "other_feature"), resolved.covariance)
    if resolved.candidates is not None:
        arrays["candidates"] = (("candidate", "parameter"), resolved.candidates)
    return arrays, {
        "facts": resolved.facts,
        "observation": hashlib.sha256(b"" if resolved.observed is None else resolved.observed.tobytes()).hexdigest(),
        "config": resolved.config.model_dump(mode="json"),
        "text": resolved.text,
        "path": resolved.path,
        "hashes": resolved.sources.hashes,
        "bundled_files": resolved.sources.bundled_names,
        "optional_files": resolved.sources.optional,
        "dependencies": resolved.sources.dependencies,
        "summary_files": resolved.summary_files,
        "cheap_files": resolved.cheap_files,
        "feature_names": resolved.feature_names,
        "question": resolved.question,
        "versions": resolved.versions,
        "memory_gb": resolved.memory_gb,
        **({"suite": resolved.suite} if resolved.suite else {}),
        "created": time.time(),
    }
