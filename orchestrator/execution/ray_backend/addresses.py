"""Parse and probe the address of a head node. Ray itself would retry a wrong one for minutes."""

import contextlib
import socket
from collections.abc import Iterator

from lensloop.orchestrator.errors import InputError

LOOPBACK = "127.0.0.1"


def require_reachable_head(address: str) -> None:
    """Raise `InputError` unless a TCP connection to the head node succeeds.

    Args:
        address: HOST:PORT; or "auto", which is not checked.
    """
    if address != "auto":
        with _translate_socket_errors(address):
            socket.create_connection(_parse_address(address), timeout=10).close()


def find_source_address(head_address: str) -> str:
    """Return this machine's IP address on the route to a head node. No packet is sent.

    Args:
        head_address: HOST:PORT.
    """
    with _translate_socket_errors(head_address), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(_parse_address(head_address))
        return probe.getsockname()[0]


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "/" in address or not host or not port.isdigit() or int(port) > 65535:
        raise InputError(f"invalid address {address!r}: expected HOST:PORT of a Ray head node, such as node1:6379")
    return host.strip("[]"), int(port)


@contextlib.contextmanager
def _translate_socket_errors(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"no Ray head answers at {address}: {error.strerror or error}; check the address") from None
