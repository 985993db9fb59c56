"""An HTTP proxy in front of the tests' S3 server, which resets, delays or refuses a fraction of the requests.

    python faulty_proxy.py HOST FAULT_FRACTION DELAY_SECONDS

It prints its port, and then the name of each fault that it injects, or "none", one line for each request.
"""

import contextlib
import http.client
import os
import random
import socket
import struct
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UPSTREAM = ("127.0.0.1", 8333)
REFUSALS = {"SlowDown": 503, "InternalError": 500, "RequestTimeout": 400}
FAULTS = ["reset_request", "reset_response", "delay_request", "delay_response", *REFUSALS]


class FaultyHandler(BaseHTTPRequestHandler):
    """A delayed request still reaches the server, after its client has abandoned and retried it."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = random.choice(FAULTS) if random.random() < self.server.fault_fraction else "none"
        os.write(1, f"{fault}\n".encode())
        if fault in REFUSALS:
            return self.send_reply(REFUSALS[fault], [], f"<Error><Code>{fault}</Code></Error>".encode())
        if fault == "reset_request":
            return self.reset_connection()
        time.sleep(self.server.delay_seconds * (fault == "delay_request"))
        with contextlib.closing(http.client.HTTPConnection(*UPSTREAM)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        if fault == "reset_response":
            return self.reset_connection()
        time.sleep(self.server.delay_seconds * (fault == "delay_response"))
        return self.send_reply(response.status, response.getheaders(), content)

    do_GET = do_PUT = forward_request

    def send_reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


if __name__ == "__main__":
    random.seed(0)
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer((sys.argv[1], 0), FaultyHandler)
    server.fault_fraction, server.delay_seconds = map(float, sys.argv[2:])
    print(server.server_address[1], flush=True)
    server.serve_forever()
