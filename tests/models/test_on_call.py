"""Silences, expected hardware, and faults that stand though their alerts are closed."""

import pytest

from gpuvigil.schemas.node_names import as_node_names, node_set
from gpuvigil.schemas.operations import EndSilence, Silence
from gpuvigil.schemas.surroundings import Port
from tests.support.scenes import FOREVER, IDLE, alerts_of, at, between, scene, story, tale, with_reboots
from tests.support.site import Site

HOT = between(0, FOREVER, [1], {"temperature_c": 97})


def silence(now, until, **conditions):
    return Silence(id="s", time=at(now), until=at(until), by="me", **conditions)


def fleet(start, end):
    return [
        scene(end - start, HOT, start=start, step=10, node=node, labels={"rack": rack}, xids={0: [(2, 48)]})
        for node, rack in (("gpu01", "r1"), ("gpu12", "r2"))
    ]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"nodes": "gpu[01-04]"}, {"gpu01 xid", "gpu01 overheating"}),
        ({"labels": {"rack": "r[2]"}}, {"gpu12 xid", "gpu12 overheating"}),
        ({"kinds": ["xid"]}, {"gpu01 xid", "gpu12 xid"}),
        ({"nodes": "gpu*", "gpus": ["GPU-gpu12-1"]}, {"gpu12 overheating"}),
        ({"nodes": "gpu01", "gpus": ["2"], "kinds": ["hardware"]}, {"gpu01 xid"}),
        ({"nodes": "*", "cluster": "other"}, set()),
    ],
)
def test_a_silence_holds_at_once_for_what_it_names(conditions, expected):
    site = Site().run(*fleet(0, 200))

    site.obey(silence(200, 900, **conditions))

    assert len(site.open) == 4
    assert {f"{each.subjects[0].node} {each.kind}" for each in site.open if each.suppressed} == expected


@pytest.mark.parametrize("ends", ["by itself", "by hand"])
def test_a_silence_covers_new_alerts_outlives_a_restart_and_ends(ends):
    site = Site()
    site.obey(silence(0, 400 if ends == "by itself" else 9000, nodes="gpu01,gpu12"))
    site.run(*fleet(0, 200)).restart()
    site.run(*fleet(200, 390))
    assert len(site.alerts) == 4
    assert all(each.suppressed for each in site.alerts)

    if ends == "by hand":
        site.obey(EndSilence(id="e", time=at(390), by="me", silence="s"))
    site.run(*fleet(390, 450))

    assert [each.suppressed for each in site.open] == [False] * 4


def test_a_silence_touches_only_the_alerts_that_it_names_after_state_is_lost():
    settings = {"maintenance": [{"nodes": ["gpu01"], "start": at(0), "end": at(9000)}]}
    site = Site(**settings).run(*fleet(0, 200))
    site.restart(lose=("node", "fleet"), **settings)

    def suppressed():
        return sorted(each.subjects[0].node for each in site.open if each.suppressed)

    site.obey(silence(200, 900, nodes="gpu12"))
    assert suppressed() == ["gpu01", "gpu01", "gpu12", "gpu12"]
    site.obey(EndSilence(id="e", time=at(210), by="me", silence="s"))
    assert suppressed() == ["gpu01", "gpu01"]


@pytest.mark.parametrize("lose", [("node", "fleet"), ("node",)])
@pytest.mark.parametrize(("maintenance_s", "silence_s"), [(300, 600), (600, 300)])
def test_a_logged_fault_pages_when_its_maintenance_and_its_silence_are_over_though_state_was_lost(
    lose, maintenance_s, silence_s
):
    settings = {"maintenance": [{"nodes": ["n1"], "start": at(0), "end": at(maintenance_s)}]}
    site = Site(**settings).run(scene(100, step=10, xids={0: [(2, 48)]}))
    site.restart(lose=lose, **settings)
    site.obey(silence(100, silence_s, nodes="n1"))

    site.run(scene(490, start=100, step=10))
    assert [each.suppressed for each in site.alerts] == [True]
    site.run(scene(200, start=590, step=10))
    assert [(each.revision, each.suppressed) for each in site.alerts] == [(0, True), (1, False)]


@pytest.mark.parametrize("lose", [("node", "fleet"), ("fleet",)])
def test_the_end_of_a_silence_leaves_an_orphan_in_maintenance_suppressed_though_its_node_is_off(lose):
    settings = {
        "maintenance": [{"labels": {"rack": "r1"}, "models": ["*H100"], "start": at(0), "end": at(900)}],
        "silent_after_s": 9000,
    }
    site = Site(**settings)
    site.obey(quiet := silence(0, 9000, nodes="n1"))
    site.run(scene(100, step=10, xids={0: [(2, 48)]}, labels={"rack": "r1"}))
    site.restart(lose=lose, silences=[quiet], **settings)

    site.obey(EndSilence(id="e", time=at(100), by="me", silence="s"))
    site.wait_until(890)
    assert [each.suppressed for each in site.alerts] == [True]
    site.wait_until(990)
    assert [each.suppressed for each in site.alerts] == [True, False]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10,3],login", ["gpu08", "gpu09", "gpu10", "gpu3", "login"]),
        ("r[1-2]n[1-2] x", ["r1n1", "r1n2", "r2n1", "r2n2", "x"]),
    ],
)
def test_host_lists(text, names):
    assert list(node_set(text).names) == names


@pytest.mark.parametrize("text", ["n[1-999999999]", "n[1-999]x[1-999]", "n[5-1]", " , "])
def test_a_host_list_that_is_wrong_or_endless_is_refused(text):
    with pytest.raises(ValueError, match=r"names|backwards"):
        node_set(text)


def test_any_node_can_be_named_alone():
    assert node_set(as_node_names("a[1-2],*")).has("a[1-2],*")
    assert not node_set(as_node_names("a*")).has("ab")


def standing_after(script, xids=None, reboot_at=FOREVER, **options):
    def records(start, end):
        return with_reboots(scene(end - start, script, start=start, step=10, xids=xids), reboot_at)

    site = Site().run(records(0, 120))
    site.resolve(*site.open, **options)
    site.run(records(120, 400))
    assert site.open == []
    return "unrepaired" in site.alerts[-1].evidence, [each.kind for each in site.summaries[-1].standing or ()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, ["xid"])),
        ({"reboot_at": 200}, (False, [])),
        ({"repaired": True}, (False, [])),
        ({"verified": True}, (False, [])),
        ({"false_alarm": True}, (False, [])),
    ],
)
def test_an_xid_that_is_closed_by_hand_stands_until_its_repair(options, expected):
    assert standing_after(lambda t, gpu: {}, {10: [(1, 48)]}, **options) == expected


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"status": "lost"}, {}, (True, ["gpu_lost"])),
        ({"status": "lost"}, {"repaired": True}, (True, ["gpu_lost"])),
        ({"status": "lost"}, {"relearn": True}, (False, [])),
        ({"remap_failed": 1}, {"reboot_at": 200}, (True, ["memory_errors"])),
    ],
)
def test_closing_an_alert_does_not_mend_a_gpu(changes, options, expected):
    assert standing_after(between(20, FOREVER, [1], changes), **options) == expected


def test_a_node_that_boots_with_seven_gpus_of_eight_is_an_alert_until_the_eighth_is_back():
    expect = [{"gpus": 4}, {"nodes": ["n[1-2]"], "gpus": 8}]
    seven, eight = scene(100, gpus=7, step=5), scene(200, gpus=8, step=5, start=100)

    alerts = alerts_of(seven, eight, scene(300, node="n3", step=5), expect=expect)

    assert tale(alerts) == [("unexpected_hardware", "critical", "n1"), ("unexpected_hardware", "recovered", "n1")]
    assert alerts[0].summary == "n1 is not as expected: it has 7 GPUs, not 8"


def test_a_gpu_that_was_seen_to_go_is_one_alert():
    alerts = alerts_of(scene(200, between(50, FOREVER, [3], None), step=5), expect=[{"gpus": 4}])

    assert story(alerts) == [("gpu_lost", "critical", [3])]


@pytest.mark.parametrize(
    ("expected", "readings", "told"),
    [
        ({"model": "*H100*", "driver": "580.*", "ports": 1, "port_rate_gbps": 400, "vbios": "unread"}, {}, None),
        ({"model": "*B200*"}, {}, "GPU 0's model is NVIDIA H100, not *B200*"),
        ({"driver": "590.*"}, {}, "its driver is 580.1, not 590.*"),
        ({"ports": 2, "port_rate_gbps": 400}, {}, "it has 1 ports up at 400 Gb/s, not 2"),
        ({"nvlinks": 18}, {"nvlink_links_up": 17}, "GPU 0 has 17 NVLinks up, not 18"),
        ({"pcie_width": 16}, {"pcie_link_width": 8}, "GPU 0 has 8 PCIe lanes, not 16"),
        ({"pcie_generation": 5}, {"pcie_link_generation": 4}, "GPU 0 has 4 as its PCIe generation, not 5"),
        ({"pcie_generation": 5}, IDLE | {"pcie_link_generation": 1}, None),
    ],
)
def test_each_expectation(expected, readings, told):
    ports = [Port(name=f"mlx5_{each}/1", up=True, rate_gbps=rate) for each, rate in enumerate((400, 200))]
    records = scene(20, lambda t, gpu: readings, gpus=1, driver_version="580.1", ports=ports)

    alerts = [each for each in alerts_of(records, expect=[expected]) if each.kind == "unexpected_hardware"]

    assert [each.evidence["differences"] for each in alerts] == [[told]] * bool(told)
