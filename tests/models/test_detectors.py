import pytest

from gpuvigil.models.engine import Engine
from gpuvigil.schemas.metrics import GIB, MIB, ClockEvent
from tests.support.scenes import HOUR, IDLE, MINUTE, alerts_of, between, scene, seconds_in, story

FOREVER = float("inf")
LOCKED = {"sm_clock_mhz": 1590, "power_w": 500}


def of_kind(kind, alerts):
    return [alert for alert in alerts if alert.kind == kind]


class TestSlowGpu:
    @pytest.mark.parametrize(
        ("step", "within_s"), [(0.1, 3 * MINUTE), (1, 3 * MINUTE), (30, 8 * MINUTE), (600, 3 * HOUR)]
    )
    def test_a_gpu_slow_from_its_first_sample_is_found_at_any_sampling_rate(self, step, within_s):
        alerts = alerts_of(scene(within_s, between(0, FOREVER, [3], LOCKED), step=step))

        assert story(alerts) == [("slow_gpu", "warning", [3])]

    def test_half_of_a_node_can_be_slow(self):
        assert story(alerts_of(scene(300, between(0, FOREVER, [0, 1], LOCKED)))) == [("slow_gpu", "warning", [0, 1])]

    def test_a_lone_gpu_is_judged_by_its_own_past(self):
        (alert,) = alerts_of(scene(900, between(510, FOREVER, [0], LOCKED), gpus=1))

        assert "its usual 1980 MHz" in alert.summary

    def test_a_heavier_job_at_the_power_cap_is_not_slow(self):
        heavy = {"sm_clock_mhz": 1400, "power_w": 690, "memory_used_bytes": 70 * GIB, "temperature_c": 64}

        assert alerts_of(scene(900, between(300, FOREVER, [0], heavy))) == []

    def test_another_model_is_no_peer(self):
        assert alerts_of(scene(600, between(0, FOREVER, [0], LOCKED | {"model": "NVIDIA A100"}))) == []

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"clock_event_reasons": ClockEvent.POWER_BRAKE, "sm_clock_mhz": 500, "power_w": 250}, "power brake"),
            ({"power_limit_w": 500, "power_w": 495, "sm_clock_mhz": 1800}, "limit is 500 W, not 700 W"),
        ],
    )
    def test_the_cause_is_named_when_it_is_known(self, changes, cause):
        (alert,) = of_kind("slow_gpu", alerts_of(scene(600, between(100, FOREVER, [1], changes))))

        assert cause in alert.summary

    def test_it_resolves_only_under_load(self):
        def script(t, gpu):
            return IDLE if 300 <= t < 2 * HOUR else LOCKED if t < 300 and gpu == 3 else {}

        fired, resolved = alerts_of(scene(2.2 * HOUR, script, step=10))

        assert (fired.id, resolved.state) == (resolved.id, "resolved")
        assert seconds_in(resolved) > 2 * HOUR

    def test_a_fault_that_comes_and_goes_does_not_flap(self):
        alerts = alerts_of(scene(HOUR, lambda t, gpu: LOCKED if gpu == 3 and t % 360 < 200 else {}, step=5))

        assert story(alerts) == [("slow_gpu", "warning", [3])]


class TestOverheating:
    @pytest.mark.parametrize(
        ("changes", "severity"),
        [
            ({"temperature_c": 80, "max_operating_temperature_c": 78, "slowdown_temperature_c": 90}, "warning"),
            ({"temperature_c": 91, "max_operating_temperature_c": 78, "slowdown_temperature_c": 90}, "critical"),
            ({"temperature_c": 77, "temperature_margin_c": -1, "slowdown_margin_c": -2}, "warning"),
            ({"temperature_c": 77, "temperature_margin_c": -3, "slowdown_margin_c": -2}, "critical"),
            ({"temperature_c": 88}, "warning"),
            ({"memory_temperature_c": 96, "max_memory_temperature_c": 95}, "warning"),
            ({"clock_event_reasons": ClockEvent.HARDWARE_THERMAL}, "critical"),
        ],
    )
    def test_the_devices_own_limits_decide(self, changes, severity):
        assert story(alerts_of(scene(100, between(0, FOREVER, [0], changes)))) == [("overheating", severity, [0])]

    @pytest.mark.parametrize(
        "changes",
        [
            {"temperature_c": 86, "max_operating_temperature_c": 93},
            {"temperature_c": 86, "model": "A card that gpuvigil has never met"},
            {"clock_event_reasons": ClockEvent.POWER_CAP},
            {"temperature_c": 82_505},
        ],
    )
    def test_a_warm_card_a_power_cap_and_a_glitch_are_normal(self, changes):
        assert alerts_of(scene(600, lambda t, gpu: changes)) == []

    def test_the_slow_clock_of_a_hot_gpu_is_evidence_and_no_second_alert(self):
        (alert,) = alerts_of(scene(600, between(0, FOREVER, [2], LOCKED | {"temperature_c": 88})))

        assert (alert.kind, alert.evidence["sm_clock_mhz"]) == ("overheating", 1590)


class TestOomRisk:
    @pytest.mark.parametrize(
        ("step", "every_s", "rise_mib"),
        [(1, 1, 20), (1, 100, 512), (30, 20 * MINUTE, 1024)],
        ids=["steady", "steps", "slow"],
    )
    def test_a_leak_is_reported_with_the_time_left(self, step, every_s, rise_mib):
        full_s = 20 * GIB / (rise_mib * MIB / every_s)

        def script(t, gpu):
            return {"memory_used_bytes": 60 * GIB + t // every_s * rise_mib * MIB}

        (alert,) = alerts_of(scene(full_s, script, gpus=1, step=step))

        assert alert.kind == "oom_risk"
        assert full_s - seconds_in(alert) > 10 * MINUTE
        assert alert.evidence["seconds_left"] == pytest.approx(full_s - seconds_in(alert), rel=0.25)

    def test_a_job_that_leaks_on_many_nodes_is_one_alert(self):
        def script(t, gpu):
            return {"memory_used_bytes": 60 * GIB + t * 20 * MIB, "jobs": ["77"]}

        (alert,) = alerts_of(*(scene(400, script, node=node, step=5) for node in ("a", "b", "c")))

        assert (len(alert.subjects), alert.jobs) == (12, ["77"])

    @pytest.mark.parametrize(
        "script",
        [
            pytest.param(lambda t, gpu: {"memory_used_bytes": 79.9 * GIB}, id="full on purpose"),
            pytest.param(lambda t, gpu: {"memory_used_bytes": min(20 + t // 120 * 19, 77) * GIB}, id="a few steps"),
            pytest.param(lambda t, gpu: {"memory_used_bytes": (60 + t % 100 / 5) * GIB}, id="a sawtooth"),
            pytest.param(lambda t, gpu: IDLE | {"memory_used_bytes": min(t / 10, 75) * GIB}, id="loading a model"),
        ],
    )
    def test_ordinary_use_of_memory_raises_nothing(self, script):
        assert alerts_of(scene(20 * MINUTE, script, gpus=1, step=5)) == []


class TestAnomaly:
    def test_what_no_named_detector_knows_is_a_ticket_that_names_what_moved(self):
        draws_less = between(5 * MINUTE, 20 * MINUTE, [1], {"power_w": 380, "temperature_c": 48})

        alerts = alerts_of(scene(45 * MINUTE, draws_less, step=5))

        assert story(alerts) == [("anomaly", "info", [1]), ("anomaly", "recovered", [1])]
        assert alerts[0].evidence["features"][0] == "power"

    def test_flat_input_is_not_anomalous(self):
        assert alerts_of(scene(6 * HOUR, lambda t, gpu: {"frozen": True}, step=10)) == []


def test_a_detector_without_its_metrics_says_that_it_is_blind():
    engine = Engine()

    alerts_of(scene(100, lambda t, gpu: {"memory_total_bytes": None}), engine=engine)

    assert engine.blind["n1"]["oom_risk"] == "needs memory_total_bytes"
    assert "overheating" not in engine.blind["n1"]
