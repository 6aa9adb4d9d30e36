"""Receivers that lose their keys or their speed, and silences that must hold."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from gpuvigil.net.http import Http, UnavailableError
from tests.support.alertmanager import Alertmanager
from tests.support.commands import PATIENCE_S, eventually
from tests.support.metrics import Metrics


@pytest.fixture
def trickler():
    """A server that never ends its answer."""

    def answer(connection):
        with connection, suppress(OSError):
            connection.sendall(b"HTTP/1.")
            while True:
                time.sleep(0.1)
                connection.sendall(b"a")

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_a_request_has_a_deadline(trickler):
    with pytest.raises(UnavailableError, match="in time"):
        Http("slow", trickler, timeout_s=0.5).request("POST", body=b"{}")


def test_a_receiver_that_trickles_shows_as_lag_and_does_not_hold_up_a_stop(alerts, notify, trickler):
    running = notify("--webhook", trickler)
    alerts.fire("a")

    running.wait_for(lambda: Metrics(running).sum("receiver_lag_records") == 1)
    running.process.terminate()
    assert running.process.wait(PATIENCE_S) == 0


def test_a_page_waits_for_a_rotated_key_and_a_restarted_proxy(alerts, notify, inbox, tmp_path):
    inbox.answers["/proxy"] = lambda _: (404 if len(inbox.posts["/proxy"]) < 2 else 200, {})
    inbox.answers["/pager"] = lambda body: (202 if b"new-key" in body else 401, {})
    (key := tmp_path / "key").write_text("old-key")
    running = notify(
        receivers=[
            {"name": "proxy", "type": "webhook", "url": f"{inbox.url}/proxy"},
            {"name": "pager", "type": "pagerduty", "url": f"{inbox.url}/pager", "secret_file": str(key)},
        ]
    )
    alerts.fire("a")
    running.wait_for(lambda: inbox.posts["/pager"])
    key.write_text("new-key")

    running.wait_for(lambda: inbox.bodies("/pager") and inbox.bodies("/proxy"))
    assert alerts.read("dead-letters") == []


def test_a_silence_on_a_node_holds_when_other_nodes_join_its_alert(alerts, notify, alertmanager):
    notify("--alertmanager", alertmanager.url)
    alerts.fire("a", ["gpu01"])
    eventually(alertmanager.firing)
    alertmanager.silence(node="gpu01")

    alerts.fire("a", subjects=[{"node": node, "gpu": 0} for node in ("gpu01", "gpu02")])

    eventually(lambda: len(alertmanager.firing()) == 2)
    states = {each["labels"]["node"]: each["status"]["state"] for each in alertmanager.firing()}
    assert states == {"gpu01": "suppressed", "gpu02": "active"}


def test_a_notification_links_to_its_page_and_gives_the_next_command(alerts, notify, alertmanager):
    notify("--alertmanager", alertmanager.url, env={"GPUVIGIL_URL": "https://gpus.example/"})
    alerts.fire("a", ["n; 1"])

    (entry,) = eventually(alertmanager.firing)

    assert entry["generatorURL"] == "https://gpus.example/#alert?id=a"
    assert entry["annotations"]["next"] == "gpuvigil explain gpu 'n; 1' 0"


def test_every_peer_of_an_alertmanager_gets_every_alert_and_one_that_is_down_holds_back_no_other(
    alerts, notify, inbox, tmp_path_factory
):
    first, second = peers = [Alertmanager(tmp_path_factory.mktemp("peer"), inbox.url) for _ in range(2)]
    try:
        first.start(second)
        second.start(first)
        running = notify(receivers=[{"name": "am", "type": "alertmanager", "urls": [each.url for each in peers]}])
        alerts.fire("a")
        running.wait_for(lambda: first.labels("alert_id") == second.labels("alert_id") == ["a"])

        first.kill()
        alerts.fire("b")
        running.wait_for(lambda: {"a", "b"} == {each["groupLabels"]["alert_id"] for each in inbox.bodies()})
        alerts.resolve("a")

        first.start(second)
        running.wait_for(lambda: first.labels("alert_id") == second.labels("alert_id") == ["b"])
    finally:
        for each in peers:
            each.kill()
