"""An alert of a site's own kind, or from a newer worker, passes through every reader."""

import sys

import pytest

from gpuvigil import KafkaSettings, subscribe
from tests.support.commands import json_lines, run

KIND, ACTION = "coolant_flow_below_minimum", "call_facilities"
UNKNOWN = {"kind": KIND, "category": "facility", "action": ACTION, "summary": "gpu01 has little coolant"}


def test_every_receiver_gets_it_from_firing_to_resolved(alerts, notify, inbox, alertmanager):
    receivers = [
        {"name": name, "type": name, "url": f"{inbox.url}/{name}", "secret": "key"}
        for name in ("slack", "pagerduty", "webhook")
    ]
    running = notify("--alertmanager", alertmanager.url, receivers=receivers)

    alerts.fire("a", **UNKNOWN)
    (firing,) = running.wait_for(alertmanager.firing)
    alerts.resolve("a", "a_newer_reason")
    running.wait_for(lambda: all(len(inbox.bodies(f"/{each['name']}")) == 2 for each in receivers))
    running.wait_for(lambda: alertmanager.firing() == [])

    assert (firing["labels"]["alertname"], firing["annotations"]["action"]) == (KIND, ACTION)
    fired, resolved = (message["text"] for message in inbox.bodies("/slack"))
    assert f"CRITICAL {KIND}: gpu01 has little coolant\naction: {ACTION}" in fired
    assert f"RESOLVED (a_newer_reason) {KIND}" in resolved
    trigger, resolve = inbox.bodies("/pagerduty")
    assert (trigger["payload"]["class"], trigger["payload"]["custom_details"]["action"]) == (KIND, ACTION)
    assert resolve["event_action"] == "resolve"
    assert [(body["kind"], body["action"]) for body in inbox.bodies("/webhook")] == [(KIND, ACTION)] * 2
    assert alerts.read("dead-letters") == []


@pytest.mark.parametrize("action", [ACTION, "reboot"])
def test_no_node_is_touched_for_it_whatever_action_it_suggests(alerts, notify, tmp_path, action):
    command = [sys.executable, "-c", f"open({str(tmp_path / 'ran')!r}, 'w')"]
    running = notify(actions={"kinds": ["gpu_lost"], "dry_run": False, "command": command})

    alerts.fire("a", **UNKNOWN | {"action": action})

    (record,) = running.wait_for(lambda: alerts.read("actions"))
    assert running.interrupt() == 0
    assert (record["outcome"], record["reason"]) == ("refused", f"{KIND} is not among the kinds")
    assert alerts.read("actions") == [record]
    assert not (tmp_path / "ran").exists()


def test_the_terminal_and_subscribers_get_it_whole(alerts, kafka, prefix, pipeline):
    alerts.fire("a", **UNKNOWN)
    command = "alerts", "--from-beginning", "--count", 1

    shown = run(*command, env=pipeline).stdout
    (printed,) = json_lines(run(*command, "--json", env=pipeline).stdout)
    subscription = subscribe(KafkaSettings(brokers=kafka.plain, topic_prefix=prefix), from_beginning=True)
    received = next(subscription)
    subscription.close()

    assert f"critical  {KIND}  gpu01 has little coolant" in shown
    assert f"action: {ACTION}" in shown
    assert (printed["kind"], printed["action"]) == (received.kind, received.action) == (KIND, ACTION)
