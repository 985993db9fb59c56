"""The live page's HTTP server. It reads the store only in response to requests."""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

from aiohttp import web

from lensloop.orchestrator.errors import InputError
from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.web.fragments import Sections, build_sections
from lensloop.orchestrator.views.web.page import build_frame, encode_frames, render_page
from lensloop.storage.errors import StoreError

HOST = "127.0.0.1"
POLL_SECONDS = 0.8
"""The minimum interval between polls of the store, for any number of clients."""
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class _RequestHandlers:
    """The token is in the URL: a browser would also send a cookie to other users' servers on this host."""

    def __init__(self, view: RunViewModel, executor: ThreadPoolExecutor) -> None:
        self.token = secrets.token_urlsafe(24)
        self._view, self._executor, self._last_poll_time = view, executor, time.monotonic()

    def create_app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/", self._wrap_handler(self._handle_page))
        app.router.add_get("/frame", self._wrap_handler(self._handle_frame))
        return app

    def _wrap_handler(self, handler: Callable[[Any], web.Response]) -> Any:
        """Check the token, run `handler` on the query in the executor, and map errors to status codes."""

        async def handle_request(request: web.Request) -> web.Response:
            if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), self.token.encode()):
                return web.Response(status=403, text="Invalid token: open the URL that `lensloop monitor` printed.")
            try:
                response = await asyncio.wrap_future(self._executor.submit(handler, request.query))
            except (InputError, StoreError) as error:
                response = web.Response(status=400 if isinstance(error, InputError) else 503, text=str(error))
            response.headers.update(_HEADERS)
            return response

        return handle_request

    def _build_requested_frame(self, query: Any) -> tuple[dict[str, Any], Sections]:
        view = self._view
        if time.monotonic() - self._last_poll_time > POLL_SECONDS:
            self._last_poll_time = time.monotonic()
            view.poll()
        try:
            index = view.resolve_round(int(query.get("round", -1)))
        except ValueError as error:
            raise InputError(str(error)) from None
        pair = view.resolve_pair(query.getall("name", None))
        sections = build_sections(view, index, pair)
        return build_frame(view, index, pair, sections, range(view.latest_round + 1)), sections

    def _handle_page(self, query: Any) -> web.Response:
        html = render_page(self._view, [self._build_requested_frame(query)])
        return web.Response(text=html, content_type="text/html")

    def _handle_frame(self, query: Any) -> web.Response:
        (frame, sections), cached = self._build_requested_frame(query), query.get("cached", "").split(",")
        body = encode_frames([frame], (item for item in chain(*sections.values()) if item.digest not in cached))
        return web.Response(body=body, content_type="application/json")


@contextlib.contextmanager
def serve_page(view: RunViewModel, port: int = 0) -> Iterator[str]:
    """Serve `view` on the loopback `port`, or on any free one for 0. Yields the page's URL, with its token."""
    if not 0 <= port < 2**16:
        raise InputError(f"port is {port}; expected 1 to 65535, or omit it")
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another") from None
    # The executor has one thread, since the view model is not thread-safe.
    with listener, ThreadPoolExecutor(1) as executor, contextlib.closing(asyncio.new_event_loop()) as loop:
        handlers = _RequestHandlers(view, executor)
        runner = web.AppRunner(handlers.create_app(), access_log=None, shutdown_timeout=1)

        def run_coroutine(coroutine: Any) -> None:
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        # In a notebook, the main thread already runs an event loop.
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            run_coroutine(runner.setup())
            run_coroutine(web.SockSite(runner, listener).start())
            yield f"http://{HOST}:{listener.getsockname()[1]}/?token={handlers.token}"
        finally:
            run_coroutine(runner.cleanup())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
