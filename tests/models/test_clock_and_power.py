import math
import random

import pytest

from gpuvigil.schemas.metrics import ClockEvent
from gpuvigil.schemas.units import GIB
from tests.support.scenes import (
    FOREVER,
    HOUR,
    IDLE,
    LOCKED,
    MINUTE,
    alerts_of,
    between,
    heated,
    scene,
    seconds_in,
    story,
)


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
            ({"clock_event_reasons": ClockEvent.POWER_BRAKE, "sm_clock_mhz": 500, **heated(250)}, "power brake"),
            ({"power_limit_w": 500, **heated(495), "sm_clock_mhz": 1800}, "limit is 500 W, not 700 W"),
        ],
    )
    def test_the_cause_is_named_when_it_is_known(self, changes, cause):
        (alert,) = alerts_of(scene(600, between(100, FOREVER, [1], changes)))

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


class TestPowerUnstable:
    @pytest.mark.parametrize("period_s", [2.3, 20])
    def test_power_that_swings_on_one_gpu_is_found(self, period_s):
        def script(t, gpu):
            return {"power_w": 600 + 50 * math.sin(math.tau * t / period_s)} if gpu == 2 and t >= 300 else {}

        assert story(alerts_of(scene(15 * MINUTE, script))) == [("power_unstable", "warning", [2])]

    def test_a_job_that_swings_on_every_gpu_blames_none(self):
        assert alerts_of(scene(15 * MINUTE, noise_w=80)) == []

    def test_another_job_is_no_peer(self):
        rng = random.Random(0)

        def script(t, gpu):
            return {"jobs": ["spiky"], "power_w": rng.uniform(500, 700)} if gpu == 0 else {"jobs": ["smooth"]}

        assert alerts_of(scene(15 * MINUTE, script)) == []
