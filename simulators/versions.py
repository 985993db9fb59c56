"""The version of each built-in model, which decides whether a store may be resumed."""

from collections.abc import Mapping

from lensloop.simulators.registry import MODELS


def list_model_versions() -> dict[str, str]:
    """Return the installed models' versions, under the keys that a store's `versions` attribute uses."""
    return {f"{model} model": str(entry.version) for model, entry in MODELS.items()}


def get_model_version(versions: Mapping[str, str], model: str) -> str:
    """Return the version of a model that a store recorded.

    Args:
        versions: The `versions` attribute of a stored config. Release 0.1.0 recorded no model, and had version 1.
        model: The value of `simulator.model`.
    """
    return versions.get(f"{model} model", "1")
