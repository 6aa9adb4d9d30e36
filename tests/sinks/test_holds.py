"""A node is released on evidence about its fault, and held by whether its fault holds now."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.health import Heartbeat
from tests.support.commands import run
from tests.support.metrics import Metrics
from tests.support.topics import write_topic

ON = {"kinds": ["gpu_lost", "xid", "overheating"], "dry_run": False, "quiet_s": 0, "command": ["true"]}
ROOMY = ON | {"max_nodes_out": 50}
HOT = {"kind": "overheating", "action": "inspect"}


def nodes_with(alerts, action, outcome="done"):
    return {each["node"] for each in alerts.read("actions") if (each["action"], each["outcome"]) == (action, outcome)}


def settle(alerts, running, name):
    """Until a node that is held and repaired now has been released. All before it has then been judged."""
    alerts.fire(name, [name])
    running.wait_for_log(f"hold {name} done")
    alerts.resolve(name)
    running.wait_for_log(f"release {name} done")


def test_an_alert_that_only_goes_away_releases_nothing_until_there_is_evidence(alerts, notify, kafka, prefix):
    endings = ["retired", "forgotten", "switched_off", "superseded", "merged", "a_newer_reason"]
    first = notify(actions=ROOMY)
    for name in endings:
        alerts.fire(name, [name])
    first.wait_for(lambda: nodes_with(alerts, "hold") == set(endings))

    for name in endings:
        alerts.resolve(name, name)
    first.wait_for(lambda: nodes_with(alerts, "clear", "refused") == set(endings))
    assert "its alert ended as retired, which shows no repair" in first.stderr
    first.kill()
    second = notify(actions=ROOMY)
    settle(alerts, second, "sound")
    assert nodes_with(alerts, "release") == {"sound"}

    alerts.resolve("retired", "replaced")
    alerts.resolve("forgotten", "by_hand")
    passed = ActionRecord(
        time=datetime.now(UTC),
        cluster="default",
        action="verify",
        outcome="done",
        dry_run=False,
        reason="passed",
        node="switched_off",
        alert_id="",
        revision=0,
    )
    write_topic(kafka.plain, f"{prefix}.actions", [passed.encode()], "default")

    second.wait_for(lambda: nodes_with(alerts, "release") == {"sound", *endings[:3]})
    evidence = {each["node"]: each["reason"] for each in alerts.read("actions") if each["action"] == "clear"}
    assert evidence["retired"] == "its alert ended as replaced"
    assert evidence["switched_off"] == "it has passed verify"


def test_a_fault_that_goes_on_under_another_alert_holds_its_node_until_that_one_ends(alerts, notify):
    running = notify(actions=ROOMY)
    alerts.fire("symptom", ["a"], kind="xid")
    alerts.fire("joined", ["b"], **HOT)
    alerts.fire("shared", ["c", "d", "e"], **HOT)
    running.wait_for(lambda: nodes_with(alerts, "hold") == set("abcde"))

    alerts.resolve("symptom", "superseded")
    alerts.fire("cause", ["a"], kind="slow_gpu", severity="warning", action="inspect")
    alerts.resolve("joined", "merged", merged_into="shared")
    alerts.fire("shared", subjects=[{"node": node, "gpu": 0} for node in "be"], evidence={"nodes_gone": ["d"]})
    settle(alerts, running, "sound")
    assert nodes_with(alerts, "release") == {"c", "sound"}

    alerts.resolve("cause")
    alerts.resolve("shared")
    settle(alerts, running, "last")
    assert nodes_with(alerts, "release") == {"a", "b", "c", "e", "sound", "last"}


def test_a_new_alerts_topic_releases_no_node_whichever_fault_it_is_held_for(alerts, notify, kafka, prefix, pipeline):
    first = notify(actions=ON)
    alerts.fire("a")
    first.wait_for_log("hold gpu01 done")
    alerts.fire("b", kind="xid", suppressed=True)
    first.wait_for_log("keep gpu01 done")
    first.kill()

    kafka.delete(f"{prefix}.alerts")
    run("topics", env=pipeline)
    second = notify(actions=ON)
    second.wait_for_log("no longer on the topic")
    alerts.resolve("a")
    settle(alerts, second, "sound")
    assert nodes_with(alerts, "release") == {"sound"}

    alerts.resolve("b")
    second.wait_for_log("release gpu01 done")


def test_a_late_fault_takes_its_node_out_once_it_is_known_to_hold(alerts, notify, kafka, prefix):
    def beat(time):
        write_topic(kafka.plain, f"{prefix}.health", [Heartbeat(time=time, partition=0, partitions=1).encode()], "k")

    beat(earlier := datetime.now(UTC) - timedelta(hours=3))
    running = notify(actions=ON)
    alerts.fire("holds", ["a"], time=earlier)
    alerts.fire("over", ["b"], time=earlier, evidence={"late": True})
    running.wait_for_log("the workers have stopped or are over max_age_s behind")
    running.wait_for_log("backlog is still being judged")
    assert nodes_with(alerts, "hold") == set()

    alerts.resolve("over")
    beat(datetime.now(UTC))

    running.wait_for_log("command a done")
    assert nodes_with(alerts, "hold") == {"a"}


def test_the_whole_backlog_is_read_before_anything_is_done_and_a_node_is_held_once(alerts, notify):
    alerts.fire("over", ["a"])
    alerts.repeat("over", times=2000)
    alerts.resolve("over")
    alerts.fire("holds", ["b"])

    settle(alerts, notify(actions=ROOMY), "last")

    assert [record["node"] for record in alerts.read("actions") if record["action"] == "hold"] == ["b", "last"]


def test_a_node_that_the_cap_refused_is_taken_out_when_there_is_room(alerts, notify):
    running = notify(actions=ON | {"max_nodes_out": 1})
    alerts.fire("first", ["a"])
    running.wait_for_log("hold a done")
    alerts.fire("second", ["b"], time=datetime.now(UTC) - timedelta(minutes=40), written_at=time.time() - 2400)
    running.wait_for(lambda: Metrics(running).sum("nodes_over_cap") == 1)

    alerts.resolve("first")

    running.wait_for_log("command b done")
    assert len([each for each in alerts.read("actions") if each["outcome"] == "refused"]) == 1


@pytest.mark.parametrize("differs", ["in the address", "in the conditions", "not at all"])
def test_each_of_two_clusters_has_its_own_notify_and_only_the_same_work_stands_by(
    alerts, start, pipeline, inbox, tmp_path, differs
):
    def notify_for(cluster):
        path = cluster if differs == "in the address" else "shared"
        (config := tmp_path / f"{cluster}.toml").write_text(f"""
            cluster = "{cluster}"
            actions = {{ kinds = ["gpu_lost"], dry_run = false, command = ["true"] }}
            [[receivers]]
            name = "on-call"
            type = "webhook"
            url = "{inbox.url}/{path}"
            clusters = {[cluster] if differs != "not at all" else []}
        """)
        running = start("notify", "--config", config, env=pipeline)
        running.wait_for_log(f"to the actions of cluster {cluster}")
        running.wait_for_log("on-call", times=2)
        return running

    def heard():
        return sorted((body["id"], body["state"]) for path in ("/a", "/b", "/shared") for body in inbox.bodies(path))

    first, second = notify_for("a"), notify_for("b")
    if differs == "not at all":
        first.wait_for(lambda: "Standing by for on-call, which another copy does" in first.stderr + second.stderr)
    for cluster in "ab":
        alerts.fire(cluster, [f"node-{cluster}"], cluster=cluster)
    first.wait_for(lambda: nodes_with(alerts, "command") == {"node-a", "node-b"} and len(heard()) == 2)
    assert sum(Metrics(each).sum("notify_standing_by") for each in (first, second)) == (differs == "not at all")

    assert second.interrupt() == 0
    alerts.fire("short", cluster="b", severity="warning", written_at=time.time() - 3000)
    alerts.resolve("short", written_at=time.time() - 3000)
    alerts.resolve("a")
    first.wait_for(lambda: ("a", "resolved") in heard())
    notify_for("b").wait_for(lambda: ("short", "resolved") in heard())
    assert heard() == [("a", "firing"), ("a", "resolved"), ("b", "firing"), ("short", "firing"), ("short", "resolved")]
