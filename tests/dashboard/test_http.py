"""The server's routes, headers, errors and access rules, over real sockets."""

import json
import socket
import time

import jsonschema
import pytest
import requests
from playwright.sync_api import expect

from gpuvigil import GpuvigilError
from gpuvigil.dashboard import server as web
from gpuvigil.history.database import Database
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.history.store import Store
from gpuvigil.models.engine import Engine
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.net.monitor import Monitor
from gpuvigil.schemas.kinds import Severity
from gpuvigil.schemas.timeline import as_recording
from tests.dashboard.conftest import serving
from tests.support.kafka import free_ports
from tests.support.scenes import scene

TOKEN = "sixteen-letters!"
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def filled(path=None):
    """Two minutes of one node, with a warning on GPU 0. A critical alert would leave no GPU free."""
    store, engine = Store(Database.open(path), DashboardSettings()), Engine()
    alerts = engine.process(as_recording(scene(120, xids={1: [(0, 48)]}), "test"))
    alerts = [each.model_copy(update={"severity": Severity.WARNING}) for each in alerts]
    store.add([ReceivedSummary(each, time.time() + 3600) for each in engine.summaries], alerts)
    store.roll_up()
    return store


@pytest.fixture(scope="module")
def url():
    with serving(filled()) as url:
        yield url


@pytest.fixture(scope="module")
def guarded():
    with serving(filled(), TOKEN) as url:
        yield url


def get(address, **headers):
    return requests.get(address, headers=headers, timeout=60, allow_redirects=False)


def connect(url):
    return socket.create_connection(Address.parse(url.removeprefix("http://")), timeout=60)


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/", "text/html; charset=utf-8"),
        ("/index.html", "text/html; charset=utf-8"),
        ("/app.js", "text/javascript; charset=utf-8"),
        ("/icon.svg", "image/svg+xml; charset=utf-8"),
        ("/healthz", "text/plain; charset=utf-8"),
        ("/page/fleet", "application/json"),
        ("/api/v1/alerts", "application/json"),
        ("//api/v1/alerts", "application/json"),
    ],
)
def test_get_and_head_have_the_type_and_the_security_headers(url, path, content_type):
    whole, head = get(url + path), requests.head(url + path, timeout=60)

    for response in (whole, head):
        assert response.status_code == 200
        assert {name: response.headers[name] for name in SECURITY_HEADERS} == SECURITY_HEADERS
        assert response.headers["Content-Type"] == content_type
    assert head.headers["Content-Length"] == whole.headers["Content-Length"] != "0"


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/nothing", 404, "There is nothing at this address."),
        ("/uplot.LICENSE", 404, "There is nothing at this address."),
        ("/api/v1/gpus/", 404, "There is nothing at this address."),
        ("/page/alert?id=x", 404, "There is no alert with this id."),
        ("/page/job?job=", 400, "The parameter job is missing."),
        ("/page/gpu?node=n1", 400, "The parameter gpu is missing."),
        ("/page/fleet?span=1e12", 400, "The parameter span must be a number from 0 to 6.3072e+08."),
        ("/api/v1/gpus/free?limit=-1", 400, "The parameter limit must be a number from 0 to 4.61169e+18."),
        ("/api/v1/report?until=soon", 400, "The parameter until must be a number from 0 to 1.67251e+10."),
        ("/api/v1/report?since=9&until=8", 400, "The parameter since must be a number from 0 to 8."),
    ],
)
def test_an_error_is_json_that_names_its_cause(url, path, status, message):
    response = get(url + path)

    assert (response.status_code, response.json()) == (status, {"error": message})
    assert {name: response.headers[name] for name in SECURITY_HEADERS} == SECURITY_HEADERS


def test_parameters_filter_and_blank_ones_count_as_absent(url):
    def count(query):
        return len(get(f"{url}/api/v1/gpus/free?unallocated=false&{query}").json()["gpus"])

    assert count("cluster=&limit=&model=") == count("") > 1
    assert [count(query) for query in ("limit=1", "limit=0", "cluster=other", "model=none")] == [1, 0, 0, 0]


def test_nothing_but_get_and_head_is_accepted(url):
    assert requests.post(f"{url}/api/v1/alerts", timeout=60).status_code == 501


def test_large_answers_are_compressed_for_clients_that_ask(url):
    asked = [("/uplot.min.js", "gzip"), ("/uplot.min.js", "identity"), ("/healthz", "gzip")]

    found = [get(url + path, **{"Accept-Encoding": each}).headers.get("Content-Encoding") for path, each in asked]

    assert found == ["gzip", None, None]


@pytest.mark.parametrize(
    "path", ["/", "/docs", "/openapi.json", "/swagger-ui.css", "/metrics", "/page/fleet", "/api/v1/gpus"]
)
def test_every_route_but_the_health_check_is_under_the_access_rules(url, guarded, path):
    assert get(url + path, Host="elsewhere.example").status_code == 403
    assert get(url + path, Host="localhost:1").status_code == 200
    assert get(guarded + path, Authorization="Bearer wrong").status_code == 401
    assert requests.head(guarded + path, timeout=60).status_code == 401
    assert get(guarded + path, Authorization=f"Bearer {TOKEN}", Host="elsewhere.example").status_code == 200


def test_the_health_check_is_open_and_the_token_is_swapped_for_a_cookie(url, guarded):
    assert [get(f"{each}/healthz", Host="elsewhere.example").text for each in (url, guarded)] == ["ok\n"] * 2

    login = get(f"{guarded}/?token={TOKEN}")

    cookie = login.headers["Set-Cookie"]
    assert (login.status_code, login.headers["Location"]) == (303, "./")
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert get(f"{guarded}/metrics", Cookie=cookie.partition(";")[0]).status_code == 200


def test_a_route_that_fails_gives_an_error_and_one_line_in_the_log(caplog):
    store = filled()
    with serving(store) as url:
        store.db.close()

        response = get(f"{url}/api/v1/report")

        assert (response.status_code, [*response.json()]) == (500, ["error"])
        assert get(f"{url}/healthz").ok
    assert [each.getMessage()[:17] for each in caplog.records] == ["A request failed:"]


@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_client_that_stalls_is_dropped(url, monkeypatch, sent):
    monkeypatch.setattr(web, "CLIENT_TIMEOUT_S", 1)
    with connect(url) as client:
        client.sendall(sent)
        if sent.endswith(b"\n"):
            received = b""
            while not received.endswith(b"ok\n"):
                received += client.recv(4096) or pytest.fail("no answer")
            client.sendall(b"GET / HT")

        assert client.recv(1) == b""


def test_a_port_that_is_taken_is_an_error_or_is_replaced_and_shutdown_frees_it():
    def start(address, or_any_port=False):
        return web.start_dashboard(store, Monitor("test", None), address, None, or_any_port=or_any_port)

    store = filled()
    first = start(Address(LOOPBACK, 0))
    taken = Address(LOOPBACK, first.port)

    with pytest.raises(GpuvigilError, match=f"^Cannot listen on {taken}: Address already in use. Name another"):
        start(taken)
    second = start(taken, or_any_port=True)

    assert [get(f"{each.url}/healthz").status_code for each in (first, second)] == [503, 503]
    for each in (first, second):
        each.shutdown()
    with pytest.raises(ConnectionRefusedError):
        connect(first.url)


def test_the_health_check_of_other_commands_answers_head():
    monitor, address = Monitor("test", None), Address(LOOPBACK, free_ports(1)[0])
    monitor.listen(address, or_any_port=False)

    assert requests.head(f"http://{address}/healthz", timeout=60).status_code == 503
    monitor.note_progress()
    assert requests.head(f"http://{address}/healthz", timeout=60).status_code == 200


def test_the_openapi_document_describes_every_parameter_and_matches_the_answers(url):
    document = get(f"{url}/openapi.json").json()
    every = {path: each["get"] for path, each in document["paths"].items() if "get" in each}
    routes = {path: each for path, each in every.items() if each["tags"] == ["Fleet"]}

    assert all(each["description"] for route in every.values() for each in route.get("parameters", ()))
    assert {
        path.removeprefix("/api/v1/"): {each["name"] for each in route["parameters"]} for path, route in routes.items()
    } == {
        "alerts": {"cluster", "node", "job", "kind", "severity", "since"},
        "gpus": {"cluster", "node", "job", "kind", "severity"},
        "gpus/free": {"cluster", "model", "min_free_bytes", "limit", "unallocated"},
        "report": {"cluster", "since", "until"},
        "predictors": {"cluster"},
        "survival": {"cluster"},
    }
    for path, route in routes.items():
        assert route["responses"].keys() == {"200", "4XX"}
        answer = get(f"{url}{path}?since=0&unallocated=false").json()
        assert all(answer.values())
        schema = route["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(answer, schema | {"components": document["components"]})


def test_the_openapi_page_runs_a_request_with_no_other_host(guarded, page):
    page.goto(f"{guarded}/?token={TOKEN}")
    expect(page.locator("h1")).to_be_visible()
    page.goto(f"{guarded}/docs")

    page.get_by_text("Find GPUs that are healthy and free").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_placeholder("limit").fill("1")
    page.locator("[data-param-name=unallocated] select").select_option("false")
    page.get_by_role("button", name="Execute").click()

    answer = page.locator(".live-responses-table .highlight-code pre")
    expect(answer).to_contain_text("free_memory_bytes")
    assert len(json.loads(answer.text_content())["gpus"]) == 1


def test_an_alert_of_an_unknown_kind_and_action_is_stored_listed_counted_and_drawn(tmp_path, page):
    store = filled(tmp_path / "history")
    (known,) = store.present.alerts_of("default")
    unknown = {"id": "c1", "kind": "coolant_low", "category": "facility", "action": "call_facilities"}
    about = {"summary": "Coolant flow on n1 is low.", "evidence": {"coolant_flow_lpm": 0.4}}
    store.add(alerts=[known.model_validate(known.model_dump() | unknown | about)])
    store.db.close()

    with serving(Store(Database.open(tmp_path / "history"), DashboardSettings())) as url:
        alerts = get(f"{url}/api/v1/alerts?cluster=default").json()["alerts"]
        assert unknown in [{name: each[name] for name in unknown} for each in alerts]
        assert 'kind="coolant_low",severity="warning"} 1.0' in get(f"{url}/metrics").text
        figures = get(f"{url}/api/v1/report?since=0").json()["figures"]
        assert [each["value"] for each in figures if each["name"] == "coolant_low"] == [1, 0]
        assert get(f"{url}/page/capacity").ok

        page.goto(url)
        page.get_by_role("link", name="Coolant flow").click()
        expect(page.locator(".advice")).to_contain_text("What to do: call facilities")
        expect(page.locator("figure").first).to_contain_text("Power")
        page.get_by_role("link", name="GPU 0 on n1").click()
        expect(page.locator(".alerts")).to_contain_text("coolant_low")
        page.goto("about:blank")
