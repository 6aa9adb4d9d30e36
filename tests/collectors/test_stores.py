"""Real Prometheus, behind a proxy that answers as the docs of Thanos, Mimir and Google's store say."""

import json
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests

from tests.support.commands import error_of, run
from tests.support.local_server import Handler, LocalServer
from tests.support.servers import prometheus

SAMPLES = 120
WHOLE = f"2 GPUs on 1 node, 0.50 hours, {SAMPLES} records; no alerts"


class Proxy(LocalServer):
    def __init__(self, upstream):
        super().__init__(_Handler, "/prometheus")
        self.upstream = upstream


class _Handler(Handler):
    def do_GET(self):
        address, body = urlsplit(self.path), self.read_body()
        asked = dict(parse_qsl(address.query) + parse_qsl(body.decode()))
        real = requests.get(self.server.upstream + address.path.removeprefix("/prometheus"), asked, timeout=60).json()
        status, headers, answer = self.server.behave(asked, self.headers, real) or (200, {}, real)
        self.answer(status, headers, json.dumps(answer))

    def do_POST(self):
        self.do_GET()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    start = int(time.time()) - 3000
    lines = [
        f'DCGM_FI_DEV_{name}{{gpu="{gpu}",Hostname="n1"}} {50 + n % 7} {start + 15 * n}'
        for name in ("POWER_USAGE", "GPU_TEMP")
        for gpu in (0, 1)
        for n in range(SAMPLES)
    ]
    with prometheus(tmp_path_factory.mktemp("prometheus"), "\n".join(lines)) as url, Proxy(url) as proxy:
        yield proxy


def replay(store):
    return "replay", "--prometheus", store.url, "--since", "1h"


def test_googles_store_is_asked_only_what_it_knows_and_with_the_newest_token(store, tmp_path):
    (token := tmp_path / "token").write_text("0")

    def google(asked, headers, real):
        if headers["Authorization"] != f"Bearer {token.read_text()}":
            return 401, {}, "expired"
        token.write_text(f"{token.read_text()}0")
        if unknown := asked.keys() - {"query", "time", "start", "end"}:
            return 400, {}, {"status": "error", "error": f"Unknown name {unknown.pop()}: Cannot bind query parameter"}
        if "__name__=~" in asked.get("query", ""):
            return 400, {}, {"status": "error", "error": "=~ is an unsupported matchtype for the __name__ label"}
        return None

    store.behave = google

    assert WHOLE in run(*replay(store), env={"GPUVIGIL_PROMETHEUS_TOKEN_FILE": token}).stderr


def test_mimir_gets_its_tenant_and_is_left_alone_for_as_long_as_it_asks(store):
    times = []

    def mimir(asked, headers, real):
        if headers["X-Scope-OrgID"] != "gpus":
            return 401, {}, "no org id"
        times.append(time.monotonic())
        return (
            (429, {"Retry-After": "1"} if len(times) == 3 else {}, "too many requests")
            if len(times) in (3, 6)
            else None
        )

    store.behave = mimir

    assert "Pass --prometheus-tenant" in error_of(*replay(store), status=1)
    assert WHOLE in run(*replay(store), "--prometheus-tenant", "gpus").stderr
    assert times[3] - times[2] >= 1


def test_a_partial_answer_from_thanos_is_never_taken_for_a_lost_gpu(store):
    def thanos(asked, headers, real):
        if float(asked.get("time", 0)) < time.time() - 2000:
            return None
        real["data"]["result"] = [each for each in real["data"]["result"] if each["metric"]["gpu"] == "0"]
        return 200, {}, real | {"warnings": ["store-1 is down"]}

    store.behave = thanos

    assert "is partial (store-1 is down)" in error_of(*replay(store), status=1)


@pytest.mark.parametrize(("status", "blames_credentials"), [(400, False), (401, True)])
def test_only_a_refused_login_is_put_down_to_the_credentials(store, status, blames_credentials):
    store.behave = lambda asked, headers, real: (status, {}, "no")

    assert ("credentials" in error_of(*replay(store), status=1)) == blames_credentials


def test_a_proxy_that_lets_only_queries_through_is_enough(store):
    store.behave = lambda asked, headers, real: None if "query" in asked else (404, {}, "not found")

    assert WHOLE in run(*replay(store), "--selector", '__name__!="DCGM_FI_DEV_GPU_TEMP"').stderr
