"""Keep Ray from contacting anything but the cluster, and authenticate it. Every start and connection uses this.

By default Ray queries cloud metadata addresses, posts a usage report even when reports are disabled, and finds its own
address through a public DNS server. Preventing that relies on Ray's internals, here and in node.py, so Ray's version is
bounded and a test traces a run's connections.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from lensloop.orchestrator.errors import InputError
from lensloop.simulators.user.environment import override_environment

ISOLATION_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # A process that is not given its address uses loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working directory, stores included.
}
_DRIVER_ENVIRONMENT = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


@contextlib.contextmanager
def import_isolated_ray(token: str | None) -> Iterator[Any]:
    """Yield the module `ray`, configured to contact only the cluster even if the program has already imported it.

    Args:
        token: The cluster's authentication token, if it has one.
    """
    authentication = build_authentication_environment(token) if token else {}
    with override_environment(ISOLATION_ENVIRONMENT | _DRIVER_ENVIRONMENT | authentication):
        import ray
        from ray._private import ray_constants

        overrides = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
        original_values = {name: getattr(ray_constants, name) for name in overrides}
        vars(ray_constants).update(overrides)
        token_loader = cast(Any, ray._raylet).AuthenticationTokenLoader.instance()
        token_loader.reset_cache()
        try:
            yield ray
        finally:
            vars(ray_constants).update(original_values)
            token_loader.reset_cache()


def read_token() -> str | None:
    """Return the token from RAY_AUTH_TOKEN or Ray's token file, or None if there is neither."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    return os.environ.get("RAY_AUTH_TOKEN") or (path.read_text().strip() if os.access(path, os.R_OK) else None)


def build_authentication_environment(token: str) -> dict[str, str]:
    """Return the environment variables that enable token authentication.

    Args:
        token: The cluster's token.
    """
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def make_authentication_error(address: str | None) -> InputError:
    """Return the error for a rejected token.

    Args:
        address: The cluster's address.
    """
    return InputError(f"the cluster at {address} rejected the token; set RAY_AUTH_TOKEN to the cluster's token")
