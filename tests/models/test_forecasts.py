"""The failure predictor: what it learns, what it refuses to learn, and when it may raise alerts."""

import subprocess
import sys
from functools import cache
from itertools import count

import numpy as np
import pytest

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.models.fleet.pages import with_forecasts
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.forecast import inputs, logistic, repair_log
from gpuvigil.models.forecast.hazard import FITTED
from gpuvigil.models.forecast.scorecard import Outcome, Scorecard
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.health import Forecast, Ranking
from gpuvigil.schemas.repairs import Stay, paginate
from gpuvigil.schemas.summaries import Facts, Finding, Origin, Resolved, Summary, Watermark
from gpuvigil.schemas.telemetry import Gpu, Resolve
from tests.support.scenes import DAY, HOUR, alerts_of, at, heated, scene

STEP = 6 * HOUR


class Site:
    """A live fleet stage that hears from nodes of two GPUs every six hours. Even nodes stand in rack A.

    `script(t, node)` describes GPU 0 of a node: its `errors` an hour, whether it is `lost` or a `spare`, and
    whether the node `boots` or is `away`.
    """

    def __init__(self, script=lambda t, node: {}, nodes=8, **settings):
        self.script, self.nodes, self.registry = script, nodes, Registry(DetectionSettings(**settings))
        self.stage, self.now, self.alerts, self.rankings = FleetStage(registry=self.registry), 0, [], []
        self._offsets, self._lost = count(), {}

    def run(self, days, *, restarts=False):
        for _ in range(round(days * DAY / STEP)):
            self.take([self._mark(self.now + 10)])
            reports = [each for node in range(self.nodes) for each in self._reports(node)]
            self.take([*reports, self._mark(self.now + 330)])
            self.now += STEP
            if restarts:
                self.stage = FleetStage(self.stage.snapshot(), self.registry)
        return self

    def take(self, entries):
        self.alerts += self.stage.process(entries)
        self.rankings += self.stage.take_rankings()
        return self

    def call_false_alarm(self, alert):
        command = Resolve(time=at(self.now), node=alert.subjects[0].node, alert=alert, false_alarm=True)
        return self.take([Resolved(origin=self._origin(), cluster="default", command=command)])

    @property
    def record(self):
        return self.rankings[-1].track_record

    @property
    def forecasts(self):
        return next(each.forecasts.gpus for each in reversed(self.rankings) if each.forecasts)

    def forecast(self, node):
        return next(each for each in self.forecasts if each.subject.uuid == f"GPU-{node}-0")

    def warnings(self):
        return [each for each in self.alerts if (each.kind, each.severity) == ("failure_risk", "warning")]

    def _mark(self, seconds):
        return Watermark(origin=self._origin(), partitions=1, time=at(seconds))

    def _origin(self):
        return Origin(partition=0, offset=next(self._offsets), sequence=0)

    def _reports(self, node):
        state, time = self.script(self.now, node), at(self.now + 10)
        if state.get("away"):
            return
        gpus = [Gpu(index=index, uuid=f"GPU-{node}-{index}", model="H100") for index in (0, 1)]
        if state.get("spare"):
            gpus[0] = Gpu(index=0, uuid="spare")
        about = {"cluster": "default", "node": f"n{node}", "time": time, "gpus": gpus}
        about |= {"labels": {"rack": "AB"[node % 2]}, "booted_at": time if state.get("boots") else None}
        if (is_lost := state.get("lost", False)) != self._lost.get(node, False):
            self._lost[node], subject = is_lost, Subject(node=f"n{node}", gpu=0, uuid=gpus[0].uuid)
            lost = Finding(kind="gpu_lost", subject=subject, since=time, severity="critical", action="reboot", text="")
            yield Facts(origin=self._origin(), findings=[lost] * is_lost, **about)
        features = {"ecc_corrected_total.rate": [state.get("errors", 0) / HOUR, 0]}
        yield Summary(
            origin=self._origin(), start=time, seconds=STEP, samples=1, features=features, findings=[], **about
        )


def decaying(*, fails=True):
    """Every 12 days, each of 24 nodes in its turn corrects many errors for two days, and may then lose its GPU."""

    def script(t, node):
        phase = (t + node * DAY / 2) % (12 * DAY)
        return {"errors": 500 * (9 * DAY <= phase < 11 * DAY), "lost": fails and phase == 11 * DAY}

    return script


def lost_on(day, **more):
    return lambda t, node: {"lost": True, **more} if (t, node) == (day * DAY, 0) else {}


@cache
def taught():
    return Site(decaying(), 24).run(30)


class TestLearning:
    def test_it_starts_from_the_hazard(self):
        site = Site(lost_on(1)).run(1.5)

        clean, failed = site.forecast(1), site.forecast(0)
        assert (clean.probability, clean.reasons) == (pytest.approx(FITTED.of_a_clean_gpu, rel=0.01), [])
        assert 0.1 < failed.probability < 0.2
        assert failed.reasons == ["its last hard fault ended 6.0 h ago"]
        assert site.rankings[-1].gpus[0].probability == failed.probability
        assert (site.record.forecasts, site.record.precision, site.record.alerting) == (0, None, False)

    def test_the_same_sign_is_a_warning_only_in_the_fleet_where_failures_follow_it(self):
        ailing, harmless = taught(), Site(decaying(fails=False), 24).run(15)

        likeliest = ailing.forecasts[0]
        assert likeliest.probability > 0.8
        assert likeliest.reasons[0].startswith("it corrects about")
        assert harmless.forecasts[0].probability < 0.02
        assert harmless.warnings() == []

    def test_a_symptom_that_most_gpus_have_is_no_reason_against_one_that_lacks_it(self):
        site = Site(lambda t, node: {"errors": 500 * (node > 0)}).run(1)
        predictor = site.stage._state.clusters["default", None].detectors.failure_risk.forecast.predictor
        predictor.model.weights["errors_per_hour:10"] = -10

        assert site.run(0.25).forecast(0).reasons == []

    def test_it_finds_the_bad_rack(self):
        def script(t, node):
            return {"lost": node % 2 == 0 and (t + node * DAY) % (40 * DAY) == 0}

        site = Site(script, 40).run(35)

        # Neither has had a fault yet.
        bad, good = site.forecast(2), site.forecast(1)
        assert bad.probability > 2 * good.probability
        assert "GPUs whose rack is A fail more often here" in bad.reasons

    def test_a_forecast_is_scored_as_it_was_made_and_only_when_its_time_is_up(self):
        site = Site(lost_on(2)).run(4)
        assert site.record.forecasts == 0

        record = site.run(0.25).record

        (only,) = record.calibration
        assert (record.forecasts, record.faults, record.recall) == (16, 1, 0)
        assert (only.predicted, only.observed) == (pytest.approx(FITTED.of_a_clean_gpu, rel=0.01), 1 / 16)

    def test_a_gpu_that_is_no_longer_watched_is_not_taken_to_have_survived(self):
        site = Site(lambda t, node: {"away": t > 0 and node > 1}).run(4.25)

        assert len(site.forecasts) == 4
        # The twelve that left were seen for a sixth of the horizon.
        assert site.record.forecasts == 4 + 12 / 6

    @pytest.mark.parametrize("days_later", [0, 0.75])
    def test_a_false_alarm_is_no_label_and_no_past_fault(self, days_later):
        site = Site(lambda t, node: {"lost": node == 0 and 3 * DAY <= t < 3.5 * DAY}).run(3.25 + days_later)

        site.call_false_alarm(site.alerts[-1]).run(12)

        assert (site.record.faults, site.record.base_rate) == (0, 0)
        assert (site.rankings[-1].gpus, site.forecast(0).reasons) == ([], [])

    @pytest.mark.parametrize(
        ("more", "settings", "faults"),
        [({}, {}, 1), ({"boots": True}, {}, 0), ({}, {"maintenance": [{"start": at(0), "end": at(3 * DAY)}]}, 0)],
        ids=["ordinary", "after a boot", "in maintenance"],
    )
    def test_a_suppressed_fault_is_no_label(self, more, settings, faults):
        assert Site(lost_on(2, **more), **settings).run(5).record.faults == faults

    def test_the_engine_forecasts_from_telemetry(self):
        def script(t, gpu):
            return {"ecc_corrected_total": t / HOUR * 400 * (gpu == 2)}

        engine = Engine()
        alerts_of(scene(DAY, script, step=600), engine=engine)

        first, *others = engine.forecasts
        assert (first.subject.gpu, len(others)) == (2, 3)
        assert first.reasons[0].startswith("it corrects about 398 memory errors an hour")

    def test_heat_counts_against_a_gpus_own_past_among_its_node(self):
        def script(t, gpu):
            # GPU 1 was always warm, GPU 2 gets worse, and on the third day the whole room warms.
            resistance = 1 + 0.3 * (gpu == 1) + 0.25 * max(t / DAY - 1, 0) * (gpu == 2)
            return heated(450, resistance, room_c=22 + 3 * (t > 2 * DAY))

        engine = Engine()
        alerts_of(scene(3 * DAY, script, step=1200), engine=engine)

        warming = [each.subject.gpu for each in engine.forecasts if any("it used to" in why for why in each.reasons)]
        assert warming == [2]
        assert engine.forecasts[0].reasons[0].endswith("and rising")

    def test_a_gpu_that_was_replaced_has_no_forecast_and_hands_nothing_on(self):
        site = Site(lambda t, node: {"errors": 500} if t < DAY else {"spare": node == 0}).run(1.25)

        (spare,) = (each for each in site.forecasts if (each.subject.node, each.subject.gpu) == ("n0", 0))
        assert (spare.subject.uuid, spare.reasons) == ("spare", [])

    def test_what_led_up_to_a_fault_is_forgotten_with_it(self):
        site = Site(lambda t, node: {"errors": 5000 * (t <= DAY), "lost": (t, node) == (DAY, 0)}, 2).run(1.5)

        assert site.forecast(0).reasons == ["its last hard fault ended 6.0 h ago"]


class TestAlerts:
    def test_none_comes_before_the_record_has_earned_it(self):
        site = taught()

        earned = next(each for each in site.rankings if each.track_record.alerting)
        first = site.warnings()[0]
        assert earned.track_record.warnings >= 10
        assert first.time >= earned.time.replace(minute=0, second=0)
        assert "may have a hard fault within 72 h" in first.summary
        assert site.record.precision > 0.9
        assert site.record.lift == pytest.approx(site.record.precision / site.record.base_rate, abs=0.1)

    def test_a_site_sets_its_own_standard(self):
        record = Site(detectors={"failure_risk": {"warns_from": 0.6, "needs_precision": 0.9}}).run(0.25).record
        card = Scorecard(needs_precision=record.needs_precision)
        for node in range(34):
            card.add_warning(Outcome(f"n{node}", came_true=True))
        assert not card.may_alert()

        card.add_warning(Outcome("n0", came_true=True))
        assert card.may_alert()

        card.set_standard(record.warns_from, record.needs_precision)
        assert (card.warns_from, card.may_alert()) == (0.6, False)

    def test_they_are_lost_again_when_warnings_stop_coming_true(self):
        card = Scorecard()
        for node in range(20):
            card.add_warning(Outcome(f"n{node}", came_true=True))
        assert card.may_alert()

        for node in range(12):
            card.add_warning(Outcome(f"n{node}", came_true=False))

        assert not card.may_alert()

    def test_one_node_that_keeps_failing_earns_none(self):
        card = Scorecard()
        for _ in range(50):
            card.add_warning(Outcome("n0", came_true=True))

        assert not card.may_alert()


def log_of(days, gpus=60):
    """It begins 400 days before the site's telemetry. The GPUs of rack A fail one after another."""
    stays = []
    for gpu in range(gpus):
        fails_on = 30 + 6 * gpu
        end = {"end": at((fails_on - 400) * DAY), "failure": "DBE"} if gpu % 2 == 0 and fails_on < days else {}
        stays.append(Stay(gpu=f"old-{gpu}", labels={"rack": "AB"[gpu % 2]}, start=at(-400 * DAY), **end))
    return paginate("default", at((days - 400) * DAY), stays)


class TestRepairLog:
    def test_it_teaches_the_first_forecast_and_earns_no_alerts(self):
        site = Site().take(log_of(400)).run(0.5)

        assert site.forecast(0).probability > 5 * site.forecast(1).probability
        assert (site.record.forecasts, site.record.alerting) == (0, False)

    def test_the_same_log_again_changes_nothing(self):
        once, twice = (Site().take(log_of(400)).run(0.5) for _ in range(2))

        assert twice.take(log_of(400)).run(5).rankings == once.run(5).rankings

    def test_a_later_version_teaches_only_the_days_that_are_new(self):
        in_two, at_once = Site().take(log_of(200) + log_of(400)).run(0.5), Site().take(log_of(400)).run(0.5)

        assert in_two.forecast(0) == at_once.forecast(0)

    def test_its_pages_wait_for_each_other_across_a_restart(self):
        (whole,) = log_of(400)
        first, second = (whole.model_copy(update={"page": n, "pages": 2, "stays": whole.stays[n::2]}) for n in (0, 1))

        site = Site().take([first]).run(0.5, restarts=True)
        assert site.forecast(0).probability == site.forecast(1).probability

        assert site.take([second]).run(0.5).forecast(0).probability > 5 * site.forecast(1).probability

    def test_a_huge_log_teaches_only_its_latest_days(self, monkeypatch):
        monkeypatch.setattr(repair_log, "MAX_CASES", 90)

        site = Site().take(log_of(400)).run(0.5)

        assert site.forecast(0).probability == site.forecast(1).probability < FITTED.of_a_clean_gpu

    def test_a_label_with_too_many_values_is_left_out(self, monkeypatch):
        monkeypatch.setattr(inputs, "MAX_VALUES", 1)

        site = Site().take(log_of(400)).run(0.5)

        assert site.forecast(0).probability == site.forecast(1).probability > FITTED.of_a_clean_gpu

    def test_a_gpu_takes_its_past_faults_from_it(self):
        stay = Stay(gpu="GPU-3-0", start=at(-30 * DAY), end=at(-DAY), failure="Xid 79")

        site = Site().take(paginate("default", at(0), [stay])).run(0.25)

        assert site.forecast(3).reasons[0].startswith("its last hard fault ended")


class TestState:
    def test_restarts_change_nothing(self):
        restarted = Site(decaying(), 24).run(30, restarts=True)

        assert restarted.warnings()
        assert (restarted.rankings, restarted.alerts) == (taught().rankings, taught().alerts)

    def test_it_is_bounded_while_nodes_come_and_go(self, monkeypatch):
        monkeypatch.setattr("gpuvigil.models.forecast.predictor.ABSENT_REMEMBERED_S", 5 * DAY)
        monkeypatch.setattr(logistic, "MAX_WEIGHTS", 3)
        monkeypatch.setattr(repair_log, "MAX_UNITS", 10)
        site = Site(lambda t, node: {"away": node != t // DAY}, 20).take(log_of(400)).run(20)

        forecast = site.stage._state.clusters["default", None].detectors.failure_risk.forecast
        predictor = forecast.predictor
        assert len(predictor.roster.seats) <= 2 * 7
        assert (len(predictor.batches), len(predictor.model.weights)) == (8, 3)
        assert len(forecast.repair_logs.taught) == len(predictor.roster.logged_since) == 10

    @pytest.mark.parametrize("wild", [1e308, -1e308, float("nan")])
    def test_a_wild_reading_leaves_every_forecast_a_probability(self, wild):
        site = Site(lambda t, node: {"errors": wild * (node == 0)}).run(5)

        assert np.isfinite([each.probability for each in site.forecasts]).all()

    def test_the_forecasts_of_a_large_cluster_come_in_records_that_kafka_takes(self):
        forecasts = [Forecast(subject=Subject(node=f"{n:0250}", gpu=0), probability=0.5) for n in range(5000)]

        pages = with_forecasts(Ranking(cluster="c", time=at(0), gpus=[]), forecasts)

        assert len(pages) > 1
        assert max(len(each.encode()) for each in pages) <= MAX_RECORD_BYTES
        assert [each for page in pages for each in page.forecasts.gpus] == forecasts

    def test_river_is_not_loaded_before_there_is_something_to_learn(self):
        program = "import sys, gpuvigil.models.detectors.fleet.failure_risk; sys.exit('river' in sys.modules)"

        assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
