"""Connect a driver to a Ray cluster, starting a private one if necessary."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.execution.ray_backend.isolation import (
    import_isolated_ray,
    make_authentication_error,
    read_token,
)
from lensloop.orchestrator.execution.ray_backend.node import Node, NodeOptions


def needs_local_cluster(address: str | None) -> bool:
    """Return whether a run starts a private cluster.

    Args:
        address: The address that the user gave, if any.
    """
    return not address and not _is_ray_initialised()


def _is_ray_initialised() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


class Connection:
    """A connection to a cluster. If the program has called `ray.init`, its connection is used and left open.

    Args:
        address: HOST:PORT of the head, or "auto". With None, a private cluster starts at once.
        local_options: The options of the private cluster's node.
    """

    def __init__(self, address: str | None, local_options: NodeOptions) -> None:
        self._address = address
        self._is_external = _is_ray_initialised()
        self.is_local = needs_local_cluster(address)
        is_authentication_disabled = os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"
        self._token = secrets.token_hex(32) if self.is_local else None if is_authentication_disabled else read_token()
        self._node = Node(local_options, self._token or "") if self.is_local else None

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield the connected module `ray`. A private cluster stops when the block ends."""
        if self._is_external:
            yield sys.modules["ray"]
            return
        try:
            with import_isolated_ray(self._token) as ray:
                address = self._node.wait_until_ready() if self._node else self._address
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except ray.exceptions.AuthenticationError:
                    raise make_authentication_error(address) from None
                except ConnectionError as error:
                    raise InputError(
                        f"{error}. Run the driver on one of the cluster's nodes, or use `lensloop submit`"
                    ) from None
                try:
                    yield ray
                finally:
                    ray.shutdown()
        finally:
            if self._node:
                self._node.close()

    def terminate_local_cluster(self) -> None:
        """Terminate the private cluster, if there is one, without waiting. Thread-safe."""
        if self._node:
            self._node.terminate_processes()
