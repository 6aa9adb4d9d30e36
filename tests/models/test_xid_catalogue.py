"""Every code of NVIDIA's Xid catalogue, and the runbook that each alert carries."""

import pytest

from gpuvigil.models.alerts.runbooks import runbook_for
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.detectors.facts.xid_table import XIDS
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.telemetry import Event, Telemetry
from tests.support.scenes import FOREVER, MINUTE, alerts_of, at, between, scene, story


def codes(text):
    spans = (word.split("-") for word in text.split())
    return [code for span in spans for code in range(int(span[0]), int(span[-1]) + 1)]


EXPECTED = {
    None: "14 37 38 43-45 66 67 93 106-108 121 137 141 152 153 160 162 163",
    ("app_fault", "info", "restart_job"): ("8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 96-105 126-135 139"),
    ("xid", "info", "watch"): (
        "1-7 9 10 12 15-24 26-30 33-36 42 47 49-53 55-59 65 73 81 87 90-92 111-118 122-125 138 157 161 164 165"
    ),
    ("xid", "info", "reset_gpu"): "63",
    ("xid", "warning", "inspect"): "61 78 142 144-150 159 166 168 170",
    ("xid", "warning", "restart_job"): "94",
    ("xid", "warning", "reset_gpu"): "109 154 171 172",
    ("xid", "critical", "inspect"): "54",
    ("xid", "critical", "reset_gpu"): "46 48 62 74 95 110 119 120 136 140 143 155 156 158 167 169 173",
    ("xid", "critical", "reboot"): "151",
    ("xid", "critical", "replace"): "64",
    ("gpu_lost", "critical", "reboot"): "79",
}
CATALOGUE = {code: expected for expected, text in EXPECTED.items() for code in codes(text)}


def logged(*events, times=1, **settings):
    records = (
        Telemetry(node="n1", time=at(10 * MINUTE * number), gpus=[], events=list(events)) for number in range(times)
    )
    return alerts_of(records, **settings)


def xid(code, **details):
    return Event(type="xid", code=code, pci="0000:4e:00", **details)


def test_the_table_has_the_whole_catalogue():
    assert sorted(CATALOGUE) == sorted(XIDS) == list(range(1, 174))


@pytest.mark.parametrize("code", CATALOGUE)
def test_each_code_has_its_verdict_and_only_a_page_drains_the_node(code):
    alerts = logged(xid(code), times=6)

    assert next(((each.kind, each.severity, each.action) for each in alerts), None) == CATALOGUE[code]
    for alert in alerts:
        assert "does not know" not in alert.summary
        assert alert.runbook.startswith("Drain the node") == (alert.severity == "critical")


@pytest.mark.parametrize(("code", "worst"), [(4242, "warning"), (109, "warning"), (56, "warning"), (164, "info")])
def test_repeats_alone_do_not_page_for_an_unknown_or_mild_code(code, worst):
    assert logged(xid(code), times=12)[-1].severity == worst


def test_an_operator_can_make_an_unknown_code_page():
    assert {alert.severity for alert in logged(xid(4242), times=4, xids={4242: {"severity": "critical"}})} == {
        "critical"
    }


@pytest.mark.parametrize("before", [[], [xid(145, fatal=False)]])
def test_an_imex_recovery_is_no_gpu_reset(before):
    (alert,) = logged(*before, xid(154, recovery_action=5), times=4)

    assert (alert.severity, alert.action) == ("warning", "inspect")
    assert "IMEX domain" in alert.summary
    assert alert.runbook.startswith("Recover the IMEX domain")


def test_the_details_of_a_memory_error_fold_into_it():
    (alert,) = logged(xid(171), xid(48))

    assert (alert.severity, alert.evidence["xids"]) == ("critical", [48, 171])


@pytest.mark.parametrize("kind", Kind)
def test_watching_never_drains_and_a_diagnosis_may_bring_its_own_runbook(kind):
    watch = Diagnosis(Severity.INFO, Action.WATCH, "is odd", {})

    assert "Drain" not in runbook_for(watch.as_finding(kind, "n1", None, 0))
    assert runbook_for(watch._replace(runbook="Call Kim.").as_finding(kind, "n1", None, 0)) == "Call Kim."


@pytest.mark.parametrize(
    ("sign", "kind"),
    [
        ({"ecc_uncorrected_total": 1}, "memory_errors"),
        ({"remapped_rows_uncorrected_total": 1}, "memory_errors"),
        ({"remap_failed": 1}, "memory_errors"),
        ({"recovery_action": 1}, "xid"),
        ({"status": "lost"}, "gpu_lost"),
    ],
)
def test_a_gauge_that_kept_only_xid_45_hides_no_other_sign(sign, kind):
    sound = dict.fromkeys(sign.keys() - {"status"}, 0)
    script = between(120, FOREVER, [1], sign)

    alerts = alerts_of(scene(300, lambda t, gpu: sound | script(t, gpu), step=30, xids={120: [(1, 45)]}))

    assert story(alerts) == [(kind, "critical", [1])]


@pytest.mark.parametrize(("sign", "kind"), [({"status": "lost"}, "gpu_lost"), ({"recovery_action": 2}, "xid")])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_single_report_is_enough(sign, kind, gpus):
    assert story(alerts_of(scene(1, between(0, 1, [0], sign), gpus=gpus))) == [(kind, "critical", [0])]
