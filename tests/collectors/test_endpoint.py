"""The HTTP client of dcgm-exporter and Prometheus, against servers on loopback."""

import gzip
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuvigil.collectors.prometheus.endpoint import MAX_RESPONSE_BYTES, Endpoint
from gpuvigil.net.http import HttpError, RefusedError, TooMuchError, UnavailableError
from tests.support.kafka import free_ports
from tests.support.servers import require

TIMEOUT_S = 30
# By path: status, headers and body. With a body of None the server sends the headers and then hangs.
ANSWERS = {
    "/metrics": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"up 1")),
    "/huge": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(MAX_RESPONSE_BYTES + 1), 1)),
    "/corrupt": (200, {"Content-Encoding": "gzip"}, b"not gzip"),
    "/moved": (302, {"Location": "/metrics"}, None),
    "/overloaded": (422, {}, b"too many\n samples"),
    "/login": (401, {}, b"<html>Log in</html>"),
    "/stalled": (200, {}, None),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers["Authorization"], form))
        status, headers, body = ANSWERS.get("/" + self.path.partition("?")[0].rpartition("/")[2], (None, {}, None))
        if status:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
        if body is None:
            self.server.done.wait()
        else:
            self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    servers = []

    def serve(tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.seen, server.done, server.address = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.done.set()
        server.shutdown()
        server.server_close()


def test_a_form_is_posted_with_the_query_and_the_token(serve, tmp_path):
    server = serve()
    (file := tmp_path / "token").write_text("t0ken\n")

    body = Endpoint(f"{server.address}?tenant=a", 0, token_file=file).fetch("/metrics", TIMEOUT_S, {"query": "a b"})

    assert (body, server.seen) == (b"up 1", [("POST", "/metrics?tenant=a", "Bearer t0ken", b"query=a+b")])


def test_credentials_come_from_the_address_alone_and_do_not_follow_a_redirect(serve, tmp_path, monkeypatch):
    server = serve()
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    assert Endpoint(f"me:s%C3%BC@{server.address}", 0).fetch("/moved", TIMEOUT_S) == b"up 1"
    Endpoint(server.address, 0).fetch("/metrics", TIMEOUT_S)

    assert [each[2] for each in server.seen] == ["Basic bWU6c8O8", None, None]


@pytest.mark.parametrize(
    ("path", "timeout_s", "kind", "message"),
    [
        ("/huge", TIMEOUT_S, TooMuchError, "its answer is over 32 MiB"),
        ("/overloaded", TIMEOUT_S, RefusedError, r"it answers 422 [\w ]+ \(too many samples\)"),
        ("/silent", 0.5, TooMuchError, "it does not answer in time"),
        ("/stalled", 0.5, TooMuchError, "it does not answer in time"),
        ("/login", TIMEOUT_S, UnavailableError, "it answers 401 Unauthorized"),
        ("/corrupt", TIMEOUT_S, UnavailableError, ".*incorrect header check"),
    ],
)
def test_a_failure_names_its_cause_and_its_kind(serve, path, timeout_s, kind, message):
    with pytest.raises(HttpError, match=f"^{message}$") as caught:
        Endpoint(f"{serve().address}?key=s3cret", 0).fetch(path, timeout_s)

    assert caught.type is kind


@pytest.mark.parametrize("token", ["s3cret\nmore", "s3cret€"])
def test_a_token_that_cannot_be_sent_is_not_quoted(serve, tmp_path, token):
    (file := tmp_path / "token").write_text(token, encoding="utf-8")

    with pytest.raises(HttpError, match=r"^its address or secret has characters that HTTP does not allow$"):
        Endpoint(serve().address, 0, token_file=file).fetch("/metrics", TIMEOUT_S)


def test_http_proxy_and_no_proxy_are_obeyed(serve, monkeypatch):
    proxy, closed = serve(), f"127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")

    assert Endpoint(closed, 0).fetch("/metrics", TIMEOUT_S) == b"up 1"
    assert proxy.seen[0][1] == f"http://{closed}/metrics"

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(HttpError, match=r"^connection refused$"):
        Endpoint(f"{closed}?key=s3cret", 0).fetch("/metrics", TIMEOUT_S)


def test_all_proxy_is_ignored(serve, monkeypatch):
    server, proxy = serve(), serve()
    monkeypatch.setenv("all_proxy", f"http://{proxy.address}")

    Endpoint(server.address, 0).fetch("/moved", TIMEOUT_S)

    assert (len(server.seen), proxy.seen) == (2, [])


def test_a_certificate_is_checked_against_the_systems_store(serve, tmp_path, monkeypatch):
    require("openssl")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    endpoint = Endpoint(f"https://{serve(tls).address}", 0)

    with pytest.raises(HttpError, match="certificate is not trusted"):
        endpoint.fetch("/metrics", TIMEOUT_S)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert endpoint.fetch("/metrics", TIMEOUT_S) == b"up 1"
