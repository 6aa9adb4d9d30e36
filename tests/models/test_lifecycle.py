"""An alert lasts for as long as its fault, and its id belongs to that fault alone."""

import pytest

from gpuvigil.schemas.kinds import Action
from tests.support.commands import json_lines, run
from tests.support.scenes import FOREVER, HOUR, IDLE, MINUTE, alerts_of, at, between, scene, story, tale
from tests.support.site import Site

HOT = {"temperature_c": 97}
LOST = between(60, FOREVER, [2], {"status": "lost"})
BOOTED = at(-30 * 86_400)


def sparse(start, end, script=lambda t, gpu: {}, step=20, **options):
    return scene(end - start, script, start=start, step=step, **options)


def test_an_alert_that_a_rule_switched_off_comes_back_under_a_new_id():
    site = Site().run(sparse(0, 300, LOST))
    site.restart(rules=[{"kinds": ["gpu_lost"], "enabled": False}])
    site.run(sparse(300, 600, LOST))
    assert site.open == []
    site.restart()
    site.run(sparse(600, 900, LOST))

    assert story(site.latest) == [("gpu_lost", "switched_off", [2]), ("gpu_lost", "critical", [2])]
    assert len({alert.started_at for alert in site.latest}) == 1


@pytest.mark.parametrize(
    ("after", "booted_at", "resolution"),
    [
        ({}, BOOTED, None),
        ({}, at(2 * HOUR), "recovered"),
        ({"energy_j": 5}, BOOTED, "recovered"),
        ({"uuid": "GPU-new"}, BOOTED, "replaced"),
    ],
    ids=["nothing", "reboot", "reset", "replacement"],
)
def test_xid_48_stays_open_until_there_is_evidence_of_a_repair(after, booted_at, resolution):
    def script(t, gpu):
        return {"energy_j": 1e9} | (after if t > 2 * HOUR and gpu == 1 else {})

    before = sparse(0, 2 * HOUR, script, step=60, xids={120: [(1, 48)]}, booted_at=BOOTED)
    alerts = alerts_of(before, sparse(2 * HOUR + 60, 3 * HOUR, script, step=60, booted_at=booted_at))

    assert story(alerts) == [("xid", "critical", [1])] + [("xid", resolution, [1])] * bool(resolution)
    assert not resolution or alerts[-1].time > at(2 * HOUR)


def test_an_xid_that_needs_no_repair_ends_after_a_quiet_hour():
    alerts = alerts_of(sparse(0, 2 * HOUR, step=60, xids={120: [(1, 31)]}))

    assert [alert.resolution for alert in alerts] == [None, "recovered"]


def test_an_uncorrectable_error_seen_in_a_lifetime_count_waits_for_a_reset():
    def script(t, gpu):
        is_faulty = gpu == 1 and t >= 600
        return {"remapped_rows_uncorrected_total": int(is_faulty), "energy_j": 5 if t > 2 * HOUR else 1e9}

    alerts = alerts_of(sparse(0, 3 * HOUR, script, step=60))

    assert [each[1] for each in story(alerts)] == ["critical", "recovered"]
    assert alerts[0].action == Action.RESET_GPU
    assert alerts[1].time > at(2 * HOUR)


@pytest.mark.parametrize(("logged_at", "jobs"), [(300, ["41"]), (305, ["41"]), (900, [])])
def test_an_xid_names_the_job_that_it_killed(logged_at, jobs):
    def script(t, gpu):
        return {"jobs": ["41"]} if t < 300 else IDLE

    (alert,) = alerts_of(sparse(0, 1000, script, step=5, xids={logged_at: [(1, 48)]}))

    assert alert.jobs == jobs


def test_unrelated_faults_on_two_nodes_keep_their_own_ids(traces):
    files = [traces.with_name("cases") / f"unrelated-{name}.prom.gz" for name in "ab"]

    alerts = json_lines(run("replay", "--json", *files).stdout)

    nodes_by_id = {(alert["id"], subject["node"]) for alert in alerts for subject in alert["subjects"]}
    assert len(nodes_by_id) == len(dict(nodes_by_id)) == 2
    assert [each["resolution"] for each in alerts if each["id"] == alerts[0]["id"]][-1] == "replaced"


@pytest.mark.parametrize(
    ("jobs", "labels", "alerts"),
    [("ab", [None, None], 2), ([None, None], [None, None], 2), ("aa", [None, None], 1), ("ab", [{"rack": "r"}] * 2, 1)],
    ids=["two jobs", "nothing known", "one job", "one rack"],
)
def test_faults_on_two_nodes_merge_only_if_they_share_something(jobs, labels, alerts):
    def node(number):
        def script(t, gpu):
            return {"jobs": jobs[number] and [jobs[number]]} | between(300, FOREVER, [0], HOT)(t, gpu)

        return sparse(0, 900, script, node=f"n{number}", labels=labels[number], step=10)

    assert len(Site().run(node(0), node(1)).open) == alerts


@pytest.mark.parametrize("lose", [["node"], ["fleet"], ["node", "fleet"]], ids="+".join)
def test_a_worker_that_starts_afresh_ends_what_is_over_and_keeps_what_holds(lose):
    def site_from(start, end, booted_at=BOOTED):
        return (
            sparse(start, end, between(60, FOREVER, [0], HOT), node="still-hot"),
            sparse(start, end, between(60, 600, [0], HOT), node="cooled"),
            sparse(start, end, node="xid", xids={60: [(1, 48)]}, booted_at=booted_at),
        )

    site = Site().run(*site_from(0, 600))
    ids = {alert.subjects[0].node: alert.id for alert in site.open}
    site.restart(lose)
    site.run(*site_from(600, 45 * MINUTE))

    assert {alert.id for alert in site.latest} == set(ids.values())
    assert {alert.id for alert in site.open} == {ids["still-hot"], ids["xid"]}
    site.run(*site_from(45 * MINUTE, 50 * MINUTE, booted_at=at(44 * MINUTE)))
    assert tale(site.open) == [("overheating", "critical", "still-hot")]


def test_the_alerts_of_a_node_that_is_never_heard_of_again_end_with_it():
    site = Site(forget_after_s=600).run(sparse(0, 300, LOST))
    site.restart(["node", "fleet"], forget_after_s=600)
    site.wait_until(20 * HOUR)
    assert len(site.open) == 1
    site.wait_until(27 * HOUR)

    assert story(site.latest) == [("gpu_lost", "retired", [2])]


@pytest.mark.parametrize("jump_s", [HOUR, -HOUR, 400 * 86_400])
def test_a_jump_of_the_brokers_clock_blinds_nothing(jump_s):
    def records(start, end):
        for record in sparse(start, end, between(900, FOREVER, [0], HOT), step=5):
            yield record.model_copy(update={"sent_at": record.time})

    calm, site = Site().run(records(0, 1500)), Site().run(records(0, 300))
    site.broker_clock_error_s = jump_s
    site.run(records(300, 600))
    assert site.nodes[0].broker_clock_error_s == pytest.approx(jump_s, abs=10)
    site.broker_clock_error_s = 0
    site.run(records(600, 1500))

    assert story(site.alerts) == story(calm.alerts) == [("overheating", "critical", [0])]
    assert abs((site.alerts[0].time - calm.alerts[0].time).total_seconds()) <= 30


@pytest.mark.parametrize("collectors_learn_after_s", [0, 200])
def test_a_node_takes_its_state_along_when_partitions_are_added(collectors_learn_after_s):
    def fleet(start, end):
        return [
            sparse(start, end, between(60, FOREVER, [0], HOT), node=f"n{each}", xids={60: [(1, 48)]})
            for each in range(6)
        ]

    site = Site(2).run(*fleet(0, 400))
    before = list(site.alerts)
    site.partitions = 5
    site.restart()
    site.run(*fleet(400, 400 + collectors_learn_after_s))
    site.collectors_partitions = 5
    site.run(*fleet(400 + collectors_learn_after_s, 1400))

    assert len(before) == 12
    assert site.alerts == before
    assert sum(stage.nodes for stage in site.nodes) == 6 > sum(stage.nodes for stage in site.nodes[:2])
    assert len({(each.node, each.known_since) for each in site.summaries}) == 6
