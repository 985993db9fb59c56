"""`lensloop monitor`: follow a run in the terminal or in a browser."""

import socket
import sys
import threading
from urllib.parse import urlsplit

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.paths import Location
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.storage.reader import Store


def monitor(store: Location, *, web: bool = False, port: int | None = None) -> None:
    """Show a run until interrupted. If stdout is not a terminal, print log lines until the run stops.

    Args:
        store: The store's path or URL.
        web: Serve a page on loopback, and print its URL.
        port: The page's port. By default, any free one.
    """
    if port is not None and not web:
        raise InputError(f"--port {port} applies only to the web page; add --web")
    view = RunViewModel(Store(store))
    # The imports are deferred so that each front end starts without the other's libraries.
    if not web:
        from lensloop.orchestrator.views.terminal.loop import run_terminal_monitor

        return run_terminal_monitor(view)

    from lensloop.orchestrator.views.web.server import serve_page

    with serve_page(view, port or 0) as url:
        address = urlsplit(url)
        print(url, flush=True)
        tunnel = f"ssh -N -L {address.port}:{address.netloc} {socket.gethostname()}"
        print(f"Open that address. From another machine, first run: {tunnel}\nCtrl-C ends this.", file=sys.stderr)
        threading.Event().wait()
