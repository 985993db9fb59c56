"""The live page's server requires its token, and is read-only."""

import json
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest

from lensloop.orchestrator.views.model.run import RunViewModel
from lensloop.orchestrator.views.web.server import serve_page
from lensloop.storage.reader import Store


@pytest.fixture(scope="module")
def address(two_parameter_store):
    with serve_page(RunViewModel(Store(two_parameter_store))) as url:
        yield urlsplit(url)


def send_request(address, target, method="GET"):
    request = urllib.request.Request(f"http://{address.netloc}{target}", method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def test_server_listens_only_on_loopback(address):
    bound_addresses = [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == address.port]
    assert set(bound_addresses) == {"127.0.0.1"}


@pytest.mark.parametrize("path", ["/", "/frame"])
def test_server_requires_token_and_allows_only_reads(address, path):
    assert send_request(address, f"{path}?{address.query}")[0] == 200
    for query in ("", "token=", address.query[:-1], "token=%C3%A9%FF"):
        status, body = send_request(address, f"{path}?{query}")
        assert status == 403
        assert "two.zarr" not in body
    assert {send_request(address, f"{path}?{address.query}", method)[0] for method in ("POST", "PUT", "DELETE")} == {
        405
    }
    assert send_request(address, f"/zarr.json?{address.query}")[0] == 404


def test_server_omits_cached_fragments(address):
    first = json.loads(send_request(address, f"/frame?{address.query}")[1])
    cached = ",".join(first["fragments"])
    assert json.loads(send_request(address, f"/frame?{address.query}&cached={cached}")[1]) == first | {"fragments": {}}
    other = json.loads(send_request(address, f"/frame?{address.query}&cached={cached}&name=omega_m&name=s_8")[1])
    assert {fragment[0] for fragment in other["fragments"].values()} == {"posterior", "acquisition"}


@pytest.mark.parametrize(("query", "cause"), [("round=9", "no round 9"), ("round=x", "'x'"), ("name=S8", "s_8")])
def test_invalid_query_error_names_cause(address, query, cause):
    status, body = send_request(address, f"/frame?{address.query}&{query}")
    assert status == 400
    assert cause in body


def test_invalid_port_is_rejected(two_parameter_store, cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for options, cause in (
            (["--web", "--port", listener.getsockname()[1]], "already in use"),
            (["--web", "--port", 70_000], "65535"),
            (["--port", 8000], "add --web"),
        ):
            code, _, err = cli("monitor", two_parameter_store, *options)
            assert code == 2
            assert cause in err
