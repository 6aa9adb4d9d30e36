import pytest
from pydantic import ValidationError

from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.base import MAX_RECORD_BYTES, utc
from gpuvigil.schemas.faults import is_hard_fault
from gpuvigil.schemas.repairs import Stay, paginate
from gpuvigil.schemas.summaries import SUMMARY_ENTRY, Finding

GPU = Subject(node="n1", gpu=0)


def test_a_long_log_is_split_into_records_that_kafka_takes():
    labels = {f"label{each}": "\N{SNOWMAN}" * 255 for each in range(32)}
    stays = [Stay(gpu=f"g{each}", start=utc(100 - each), labels=labels) for each in range(100)]

    pages = paginate("\x01" * 255, utc(200), stays)

    assert [(each.page, each.pages) for each in pages] == [(0, 3), (1, 3), (2, 3)]
    assert max(len(each.encode()) for each in pages) <= MAX_RECORD_BYTES
    assert [stay for each in pages for stay in SUMMARY_ENTRY.validate_json(each.encode()).stays] == stays[::-1]
    assert {each.id for each in pages} == {paginate("a", utc(200), stays[::-1])[0].id}
    assert pages[0].id != paginate("a", utc(200), stays[1:])[0].id


@pytest.mark.parametrize("fields", [{}, {"gpu": "a", "end": utc(0)}, {"gpu": "a", "failure": "DBE"}])
def test_an_impossible_stay_is_refused(fields):
    with pytest.raises(ValidationError):
        Stay(start=utc(1), **fields)


@pytest.mark.parametrize(
    ("kind", "severity", "action", "evidence", "is_hard"),
    [
        ("gpu_lost", "critical", "reboot", {}, True),
        ("memory_errors", "warning", "replace", {}, True),
        ("memory_errors", "warning", "reset_gpu", {}, False),
        ("driver_stalled", "critical", "reboot", {"status": "api_mismatch"}, False),
        ("failure_risk", "critical", "replace", {}, False),
        ("job_hung", "critical", "restart_job", {}, False),
    ],
)
def test_a_finding_and_its_alert_agree_on_what_is_a_hard_fault(kind, severity, action, evidence, is_hard):
    shared = {"kind": kind, "severity": severity, "action": action, "evidence": evidence, "runbook": ""}
    finding = Finding(subject=GPU, since=utc(0), text="", **shared)
    about = {"id": "a", "revision": 0, "state": "firing", "cluster": "c", "summary": "", "subjects": [GPU]}
    alert = Alert(category=finding.category, time=utc(0), started_at=utc(0), **about, **shared)

    assert is_hard_fault(finding) == is_hard_fault(alert) == is_hard
    assert not is_hard_fault(alert.model_copy(update={"resolution": "false_alarm"}))
    assert not is_hard_fault(alert.model_copy(update={"suppressed": True}))
