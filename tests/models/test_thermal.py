import math
import random

import pytest

from gpuvigil.models.engine import Engine
from gpuvigil.schemas.metrics import ClockEvent
from tests.support.scenes import (
    DAY,
    FOREVER,
    HOUR,
    IDLE,
    LOCKED,
    MINUTE,
    alerts_of,
    at,
    between,
    heated,
    scene,
    seconds_in,
    story,
)


class TestOverheating:
    @pytest.mark.parametrize(
        ("changes", "severity"),
        [
            ({"temperature_c": 80, "max_operating_temperature_c": 78, "slowdown_temperature_c": 90}, "warning"),
            ({"temperature_c": 91, "max_operating_temperature_c": 78, "slowdown_temperature_c": 90}, "critical"),
            ({"temperature_c": 77, "temperature_margin_c": -1, "slowdown_margin_c": -2}, "warning"),
            ({"temperature_c": 77, "temperature_margin_c": -3, "slowdown_margin_c": -2}, "critical"),
            ({"temperature_c": 88}, "info"),
            ({"temperature_c": 88, "sm_clock_mhz": 1850}, "warning"),
            ({"temperature_c": 88, "sm_clock_mhz": None}, "warning"),
            ({"temperature_c": 96, "model": "NVIDIA GeForce RTX 3090", "sm_clock_mhz": 1800}, "info"),
            ({"temperature_c": 101, "model": "NVIDIA GeForce RTX 3090", "sm_clock_mhz": 1800}, "critical"),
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

    @pytest.mark.parametrize(("seconds", "severities"), [(4, ["warning"]), (20, ["warning", "critical"])])
    @pytest.mark.parametrize("ends_at", [304, 318, 330])
    def test_a_moment_at_the_slowdown_point_pages_nobody_wherever_the_log_ends(self, seconds, severities, ends_at):
        def script(t, gpu):
            hot = {"temperature_c": 95 if t >= ends_at - seconds else 88}
            return {"max_operating_temperature_c": 87} | (hot if gpu == 0 else {})

        assert story(alerts_of(scene(ends_at, script))) == [("overheating", each, [0]) for each in severities]

    def test_with_no_limit_from_the_device_heat_is_a_ticket_until_it_costs_clock(self):
        def script(t, gpu):
            card = {"model": "NVIDIA RTX A6000", "power_limit_w": 300, "temperature_c": 91}
            return card | (
                {"sm_clock_mhz": 1850, "power_w": 295} if t < 600 else {"sm_clock_mhz": 1600, "power_w": 235}
            )

        ticket, warning = alerts_of(scene(900, script, gpus=1, step=5))

        assert (ticket.severity, warning.severity, warning.id) == ("info", "warning", ticket.id)
        assert seconds_in(warning) > 600

    def test_the_slow_clock_of_a_hot_gpu_is_evidence_and_no_second_alert(self):
        (alert,) = alerts_of(scene(600, between(0, FOREVER, [2], LOCKED | {"temperature_c": 88})))

        assert (alert.kind, alert.evidence["sm_clock_mhz"]) == ("overheating", 1590)


class TestCoolingDegraded:
    def test_a_step_far_below_any_limit_fires_and_resolves(self):
        alerts = alerts_of(scene(HOUR, between(10 * MINUTE, 30 * MINUTE, [1], heated(600, 1.3)), step=2))

        assert story(alerts) == [("cooling_degraded", "warning", [1]), ("cooling_degraded", "recovered", [1])]
        assert seconds_in(alerts[0]) <= 13 * MINUTE
        assert (alerts[0].evidence["temperature_c"], round(alerts[0].evidence["expected_c"])) == (71, 60)

    def test_a_whole_node_that_has_warmed_stays_so_after_its_job_changes_phase(self):
        def script(t, gpu):
            phase = {"memory_used_bytes": 60 * 2**30} if t > 20 * MINUTE else {}
            return phase | heated(600, room_c=38 if t > 10 * MINUTE else 24)

        assert story(alerts_of(scene(HOUR, script, step=2))) == [("cooling_degraded", "warning", [0, 1, 2, 3])]

    def test_a_whole_node_that_warms_during_an_evaluation_is_found_once_training_resumes(self):
        def script(t, gpu):
            if 20 * MINUTE <= t < 25 * MINUTE:
                return heated(480, room_c=24 + 2 * (t / MINUTE - 20)) | {"memory_used_bytes": 48 * 2**30}
            return heated(600, room_c=34 if t > 20 * MINUTE else 24)

        assert story(alerts_of(scene(40 * MINUTE, script, step=2))) == [("cooling_degraded", "warning", [0, 1, 2, 3])]

    def test_a_drift_over_days_never_becomes_the_baseline(self):
        def script(t, gpu):
            return heated(600, 1 + 0.1 * t / DAY * (gpu == 0))

        assert story(alerts_of(scene(3 * DAY, script, step=300))) == [
            ("failure_risk", "info", [0]),
            ("cooling_degraded", "warning", [0]),
            ("failure_risk", "superseded", [0]),
        ]

    def test_half_a_node_that_is_sick_from_its_first_sample_is_found_by_its_peers(self):
        (alert,) = alerts_of(scene(5 * MINUTE, lambda t, gpu: heated(500, 1.8 if gpu >= 2 else 1)))

        assert story([alert]) == [("cooling_degraded", "warning", [2, 3])]
        assert alert.evidence["compared_with"] == "peers"

    def test_a_gpu_that_holds_its_temperature_by_giving_up_power_is_found_from_its_first_sample(self):
        def script(t, gpu):
            return {"temperature_c": 81, "power_w": 520} if gpu == 3 else {"temperature_c": 60 + gpu}

        assert story(alerts_of(scene(20 * MINUTE, script, step=30))) == [("cooling_degraded", "warning", [3])]

    def test_a_step_is_found_where_sparse_samples_catch_the_power_at_random(self):
        rng = random.Random(5)

        def script(t, gpu):
            resistance = 1.3 if gpu == 1 and t > 30 * MINUTE else 1
            return heated(550, resistance) | {"power_w": rng.choice([250, 650, 650, 650])}

        assert story(alerts_of(scene(50 * MINUTE, script, step=15))) == [("cooling_degraded", "warning", [1])]

    @pytest.mark.parametrize("gpus", [1, 4])
    @pytest.mark.system
    def test_air_conditioning_that_cycles_raises_nothing(self, gpus):
        def script(t, gpu):
            return heated(600, room_c=24 + 5 * math.sin(math.tau * t / (6 * MINUTE)))

        assert alerts_of(scene(3 * HOUR, script, gpus=gpus, step=10)) == []

    def test_a_gpu_that_starts_work_in_the_trough_of_a_cycle_goes_by_what_its_peers_have_seen(self):
        def script(t, gpu):
            room_c = 24 - 5 * math.cos(math.tau * t / (12 * MINUTE))
            works = gpu != 0 or not 2 * MINUTE < t < 59 * MINUTE
            return heated(400 if works else 120, room_c=room_c) | ({} if works else {"utilization_pct": 0})

        assert "cooling_degraded" not in [each.kind for each in alerts_of(scene(80 * MINUTE, script, step=10))]

    @pytest.mark.parametrize("seed", range(3))
    def test_a_bursty_load_that_eases_and_returns_raises_no_warning(self, seed):
        rng = random.Random(seed)

        def script(t, gpu):
            busy_w = 450 if (t // (12 * MINUTE) + gpu) % 2 else 600
            power_w = busy_w * (1 if rng.random() < 0.75 else 0.2)
            # The core follows the moment's power, and the heat sink its mean.
            return heated(0.3 * power_w + 0.7 * 0.8 * busy_w) | {"power_w": power_w}

        assert [each for each in alerts_of(scene(3 * HOUR, script, step=30)) if each.severity != "info"] == []

    def test_a_cold_chassis_that_takes_long_to_warm_under_a_bursty_load_raises_nothing(self):
        rng = random.Random(4)

        def script(t, gpu):
            warming_c = (16 if gpu == 3 else 3) * -math.expm1(-t / (8 * MINUTE))
            return heated(450, room_c=20 + warming_c) | {"power_w": rng.choice([250, 500, 550])}

        assert alerts_of(scene(40 * MINUTE, script, step=15)) == []

    def test_a_whole_node_that_warms_within_minutes_is_one_alert(self):
        def script(t, gpu):
            return heated(600, room_c=24 + 14 * min(max(t - 600, 0) / 180, 1))

        assert story(alerts_of(scene(20 * MINUTE, script, step=2))) == [("cooling_degraded", "warning", [0, 1, 2, 3])]

    def test_a_lighter_load_does_not_clear_it(self):
        def script(t, gpu):
            return heated(600 if t < 20 * MINUTE else 300, 1.2 if gpu == 1 and t > 10 * MINUTE else 1)

        assert story(alerts_of(scene(2 * HOUR, script, step=10))) == [("cooling_degraded", "warning", [1])]

    @pytest.mark.parametrize("gpus", [1, 4])
    @pytest.mark.system
    def test_the_daily_swing_of_the_room_raises_nothing(self, gpus):
        def script(t, gpu):
            return heated(600, room_c=24 - 4.5 * math.cos(math.tau * t / DAY))

        assert alerts_of(scene(DAY, script, gpus=gpus, step=100)) == []

    @pytest.mark.parametrize(
        "script",
        [
            pytest.param(lambda t, gpu: heated(600, 1 + 0.45 * (gpu == 3)), id="a slot that is always 16 °C warmer"),
            pytest.param(lambda t, gpu: heated(300 if t < 900 else 690), id="a load never seen before"),
            pytest.param(lambda t, gpu: heated(600, 1.25) | {"jobs": ["b"]} if t > 900 else {}, id="a hotter program"),
            pytest.param(between(900, FOREVER, [1], heated(600, 1.3) | {"uuid": "GPU-new"}), id="a swapped GPU"),
        ],
    )
    def test_what_is_warm_for_a_reason_raises_nothing(self, script):
        assert alerts_of(scene(40 * MINUTE, script, step=5)) == []

    def test_sentinels_and_a_gap_poison_no_baseline(self):
        def script(t, gpu):
            if t % 100 == 50:
                return {"temperature_c": 2147483634, "power_w": 2**47, "frozen": True}
            return heated(600, 1.3) if gpu == 0 and t > 5.3 * HOUR else {}

        (alert,) = alerts_of(scene(HOUR, script, step=10), scene(HOUR / 2, script, step=10, start=5 * HOUR))

        assert story([alert]) == [("cooling_degraded", "warning", [0])]
        assert alert.started_at >= at(5.3 * HOUR - 30)

    def test_it_says_that_it_is_blind_until_there_is_load(self):
        engine = Engine()

        alerts_of(scene(5 * MINUTE, lambda t, gpu: IDLE), engine=engine)

        assert "no load" in engine.blind["n1"]["cooling_degraded"]


class TestFanUnstable:
    def test_a_fan_that_hunts_is_found_with_its_period(self):
        def script(t, gpu):
            return {"fan_pct": round(60 + 10 * math.sin(math.tau * t / 45) * (gpu == 1))}

        (alert,) = alerts_of(scene(15 * MINUTE, script))

        assert story([alert]) == [("fan_unstable", "warning", [1])]
        assert alert.evidence["period_s"] == pytest.approx(45, rel=0.1)

    def test_a_fan_that_follows_its_load_is_doing_its_job(self):
        def script(t, gpu):
            wave = math.sin(math.tau * t / 45)
            return heated(500 + 150 * wave) | {"fan_pct": round(60 + 10 * wave)}

        assert alerts_of(scene(15 * MINUTE, script)) == []

    @pytest.mark.parametrize(("temperature_c", "kinds"), [(50, []), (78, ["fan_unstable"])])
    def test_a_fan_may_stop_and_start_while_its_gpu_is_cool(self, temperature_c, kinds):
        def script(t, gpu):
            return {"temperature_c": temperature_c, "fan_pct": 35 * (t % 90 < 45)}

        assert [alert.kind for alert in alerts_of(scene(20 * MINUTE, script, gpus=1))] == kinds

    def test_a_card_that_warms_while_its_fan_rests_is_not_poorly_cooled(self):
        def script(t, gpu):
            rests = t > 15 * MINUTE
            return {"power_w": 300, "temperature_c": 56 if rests else 44, "fan_pct": 0 if rests else 30}

        assert alerts_of(scene(19 * MINUTE, script, gpus=1, step=5)) == []
