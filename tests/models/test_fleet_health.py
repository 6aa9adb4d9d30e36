"""Silent nodes, drivers that differ, and the ranking of risks."""

from datetime import timedelta

import pytest

from benchmarks.evaluation import repeat_faults
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.models.forecast.hazard import FITTED
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.repairs import Stay, paginate
from gpuvigil.schemas.telemetry import Resolve
from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import Fleet
from tests.support.live import Live
from tests.support.scenes import (
    DAY,
    HOUR,
    LOCKED,
    MINUTE,
    alerts_of,
    at,
    between,
    heated,
    merged,
    nodes,
    scene,
    seconds_in,
    tale,
    with_reboots,
)


class TestNodeSilent:
    @pytest.mark.parametrize("count", [1, 3])
    def test_it_fires_when_every_node_goes_quiet_and_resolves_when_they_are_back(self, count):
        live, names = Live(), " ".join(f"n{node}" for node in range(count))
        live.run(merged(*nodes(count, 100)))

        (fired,) = live.wait(100, 600)
        ended = live.run(merged(*nodes(count, 90, start=600)))

        assert tale([fired, *ended]) == [("node_silent", "warning", names), ("node_silent", "recovered", names)]
        assert 90 + 120 <= seconds_in(fired) <= 90 + 150
        assert (fired.started_at, fired.jobs) == (at(90), ["7"])

    def test_an_outage_of_the_broker_is_no_silence_and_what_was_held_is_still_judged(self):
        live, back = Live(), 2 * HOUR
        records = merged(
            *nodes(2, back + 300, lambda node, t, gpu: LOCKED if (node, gpu) == (0, 0) and t > 600 else {})
        )

        alerts = live.run(each for each in records if seconds_in(each) < 300)
        # The worker is back before the collectors are.
        alerts += live.wait(back, back + 40)
        alerts += live.run(
            (each for each in records if seconds_in(each) >= 300), lambda each: max(seconds_in(each), back + 40)
        )

        assert tale(alerts) == [("slow_gpu", "warning", "n0")] * 2
        assert [(each.revision, "late" in each.evidence) for each in alerts] == [(0, True), (1, False)]

    def test_a_partition_that_lags_silences_nobody(self):
        live = Live()
        records = merged(*nodes(2, 900))

        alerts = [
            alert
            for partition in (0, 1)
            for record in records
            if record.node == f"n{partition}"
            for alert in live.append(record, seconds_in(record), partition)
        ]

        assert alerts == []

    @pytest.mark.parametrize("says_when_it_sends", [True, False])
    def test_a_wrong_clock_is_no_silence_and_hides_none(self, says_when_it_sends):
        live, alerts = Live(), []
        for record in scene(600, step=10):
            claimed = record.time + timedelta(days=400 if seconds_in(record) < 200 else -400)
            wrong = record.model_copy(update={"time": claimed, "sent_at": claimed if says_when_it_sends else None})
            alerts += live.append(wrong, seconds_in(record)) + live.tick(seconds_in(record))

        assert alerts == []
        assert tale(live.wait(600, 900)) == [("node_silent", "warning", "n1")]

    def test_a_slow_source_gets_as_long_as_its_pace_needs(self):
        live, alerts = Live(), []
        for record in scene(HOUR, step=600):
            alerts += live.run([record]) + live.wait(round(seconds_in(record)), round(seconds_in(record)) + 600)

        assert alerts + live.wait(HOUR, HOUR + 20 * MINUTE) == []
        assert tale(live.wait(HOUR + 20 * MINUTE, HOUR + 40 * MINUTE)) == [("node_silent", "warning", "n1")]

    def test_a_retired_node_is_forgotten_with_all_its_alerts(self):
        live = Live(forget_after_s=1800)
        live.run(scene(200, between(0, 999, [3], LOCKED), step=10, xids={20: [(0, 48)]}))

        ended = [alert for alert in live.wait(200, 2 * HOUR) if alert.state == "resolved"]

        assert sorted(tale(ended)) == [(kind, "retired", "n1") for kind in ("node_silent", "slow_gpu", "xid")]
        assert live.wait(2 * HOUR, 4 * HOUR) == []

    def test_relearn_retires_it_at_once(self):
        live = Live()
        live.run(scene(200, between(0, 999, [3], LOCKED), step=10))
        (silent,) = live.wait(200, 500)

        alerts = live.append(Resolve(time=at(500), node="n1", alert=silent, relearn=True), 500) + live.wait(500, 900)

        assert tale(alerts) == [("node_silent", "by_hand", "n1"), ("slow_gpu", "retired", "n1")]

    def test_in_a_recording_it_takes_other_nodes_that_go_on(self):
        dark, other = (scene(seconds, node=name, step=10) for name, seconds in (("dark", 300), ("other", 900)))
        earlier, later = (scene(600, node=name, step=10, start=start) for name, start in (("a", 0), ("b", DAY)))

        assert tale(alerts_of(dark, other)) == [("node_silent", "warning", "dark")]
        assert alerts_of(earlier, later) == []

    def test_a_job_that_hangs_for_it_raises_nothing_more(self):
        dark, *_ = nodes(1, 180)
        _, *rest = nodes(3, 15 * MINUTE, lambda node, t, gpu: {"power_w": 130, "temperature_c": 32} if t >= 180 else {})

        assert tale(alerts_of(dark, *rest)) == [("node_silent", "warning", "n0")]


class TestDriverDrift:
    @staticmethod
    def fleet(seconds, upgraded_at, down_s=0, model=lambda node: "NVIDIA H100"):
        for node, records in enumerate(
            nodes(len(upgraded_at), seconds, lambda node, *_: {"model": model(node)}, job=None)
        ):
            for record in records:
                age_s = seconds_in(record) - upgraded_at[node]
                if not 0 <= age_s < down_s:
                    yield record.model_copy(update={"driver_version": "590.48" if age_s >= 0 else "580.105"})

    def test_the_node_that_differs_from_its_cohort_is_named(self):
        (alert,) = alerts_of(self.fleet(600, [DAY, DAY, 0, DAY]))

        assert tale([alert]) == [("driver_drift", "info", "n2")]
        assert alert.evidence == {"driver": "590.48", "usual_driver": "580.105"}

    def test_other_gpus_may_have_another_driver(self):
        assert alerts_of(self.fleet(600, [DAY, DAY, 0], model=lambda node: "B200" if node == 2 else "A100")) == []

    def test_a_rolling_upgrade_is_one_alert_and_only_its_first_reboot_is_a_silence(self):
        alerts = alerts_of(self.fleet(75 * MINUTE, [300 + 600 * node for node in range(7)], down_s=300))

        drift = [each for each in alerts if each.kind == "driver_drift"]
        assert (len({each.id for each in drift}), drift[-1].resolution) == (1, "recovered")
        assert max(len(each.subjects) for each in drift) == 3
        assert {where for kind, _, where in tale(alerts) if kind != "driver_drift"} == {"n0"}


class TestFailureRisk:
    def test_gpus_are_ranked_by_their_history_which_follows_them_to_another_node(self):
        def script(t, gpu):
            return {"remapped_rows_uncorrected_total": 2 * (gpu == 3)}

        before = scene(DAY, script, step=600, xids={600: [(0, 94), (1, 48)], 12 * HOUR: [(1, 74)], 1200: [(2, 31)]})
        moved = scene(
            3 * HOUR,
            lambda t, gpu: {"uuid": "GPU-n1-1"},
            gpus=1,
            node="n2",
            step=600,
            start=2 * DAY,
            xids={2 * DAY: [(0, 48)]},
        )
        engine = Engine()

        alerts = alerts_of(with_reboots(before, HOUR, 13 * HOUR), with_reboots(moved, 2 * DAY + HOUR), engine=engine)

        assert [(each.subject.node, each.subject.gpu) for each in engine.riskiest] == [("n2", 0), ("n1", 0), ("n1", 3)]
        assert engine.riskiest[0].reasons[0].startswith("it has had Xid 48 2 times, Xid 74")
        assert engine.riskiest[2].reasons == ["it has remapped 2 rows after uncorrectable errors"]
        (risk,) = {each.id: each for each in alerts if each.kind == "failure_risk"}.values()
        assert (risk.subjects[0].uuid, risk.evidence["faults_in_30_days"]) == ("GPU-n1-1", 3)

    def test_the_ranking_and_the_forecast_agree_even_about_a_fault_during_maintenance(self):
        planned = [{"start": at(0), "end": at(HOUR), "nodes": ["planned"]}]
        scenes = [
            with_reboots(scene(3 * HOUR, step=300, node=node, xids={time: [(0, 48)]}), time + 600)
            for node, time in (("planned", 600), ("earlier", 600), ("later", 2 * HOUR))
        ]
        engine = Engine(Registry(DetectionSettings(maintenance=planned)))

        alerts_of(*scenes, engine=engine)

        *_, clean = forecasts = engine.forecasts
        assert [risk.subject.node for risk in engine.riskiest] == ["later", "earlier"]
        for risk, forecast in zip(engine.riskiest, forecasts, strict=False):
            assert (risk.subject, risk.probability) == (forecast.subject, forecast.probability)
            assert risk.score == pytest.approx(risk.probability / clean.probability, rel=0.01)
        assert forecasts[2].probability == clean.probability

    def test_a_fault_that_goes_on_is_one_fault(self):
        engine = Engine()

        alerts_of(scene(2 * DAY, step=600, xids={t: [(0, 48)] for t in range(0, 2 * DAY, 2 * HOUR)}), engine=engine)

        assert engine.riskiest[0].reasons[0].startswith("it has had Xid 48, last seen")

    def test_a_slow_gpu_that_is_then_lost_ranks_above_one_that_is_only_slow(self):
        def script(t, gpu):
            return {"status": "lost"} if gpu == 1 and t > DAY else LOCKED if gpu < 2 else {}

        engine = Engine()
        alerts_of(scene(2 * DAY, script, step=600), engine=engine)

        assert [(each.subject.gpu, *each.reasons) for each in engine.riskiest] == [
            (1, "it has had slow_gpu, gpu_lost, last seen within the past hour"),
            (0, "it has had slow_gpu, last seen within the past hour"),
        ]

    def test_a_thermal_drift_comes_with_a_range_that_holds_the_true_time(self):
        def script(t, gpu):
            return heated(600, 1 + 0.1 * t / DAY * (gpu == 0))

        (alert,) = alerts_of(scene(1.5 * DAY, script, step=300))

        left_h = (87 - 60) / 3.6 * 24 - seconds_in(alert) / HOUR
        assert (alert.kind, alert.evidence["trend"]) == ("failure_risk", "temperature")
        assert alert.evidence["limit_soonest_h"] < left_h < alert.evidence["limit_latest_h"] < 2 * left_h

    def test_errors_that_multiply_are_told_days_before_the_storm_and_sound_gpus_are_not(self):
        fault = Fault("errors_multiply", 1, [2], start_s=HOUR, seconds=5 * DAY)

        alerts = alerts_of(Fleet(32, 0, [fault], step_s=600).records(5 * DAY))

        (risk,) = (each for each in alerts if each.kind == "failure_risk")
        left_h = 9 * 24 - seconds_in(risk) / HOUR
        assert (risk.subjects[0].node, risk.subjects[0].gpu) == ("sim-001", 2)
        assert risk.evidence["limit_soonest_h"] < left_h < risk.evidence["limit_latest_h"]

    def test_a_live_cluster_gets_a_ranking_every_five_minutes(self):
        live = Live()
        live.run(with_reboots(scene(2 * HOUR + 120, step=30, xids={30: [(1, 48)]}), 600))

        rankings = live.fleet.take_rankings()

        assert [each.time for each in rankings] == [at(5 + 300 * number) for number in range(25)]
        assert [each.subject.gpu for each in rankings[-1].gpus] == [1]
        assert rankings[12].gpus[0].score > rankings[-1].gpus[0].score > 1

    def test_a_repair_log_alone_gives_no_ranking_to_replace_that_of_a_recording(self):
        live = Live()
        live.fleet.process(paginate("default", at(0), [Stay(node="n1", start=at(-DAY))]))

        live.wait(0, 15 * MINUTE)
        assert live.fleet.take_rankings() == []

        live.run(list(scene(30 * MINUTE, step=30))[30:])
        assert live.fleet.take_rankings()

    def test_the_hazard_is_the_one_that_the_public_record_gives(self, traces):
        assert pytest.approx(FITTED, rel=0.03) == repeat_faults.fit(repeat_faults.read(traces))
