import random
from itertools import accumulate

import pytest

from gpuvigil.schemas.units import GIB, MIB
from tests.support.scenes import HOUR, IDLE, MINUTE, alerts_of, at, heated, scene, seconds_in, story

WAITING = heated(115) | {"utilization_pct": 0}


def trains_then(changes, after_s=10 * MINUTE):
    return lambda t, gpu: {"jobs": ["7"]} | (changes(t) if t >= after_s else {})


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

    @pytest.mark.parametrize("step", [5, 30])
    def test_an_allocator_that_keeps_its_largest_batch_is_no_leak(self, step):
        rng = random.Random(3)
        batches = [[min(20 + rng.lognormvariate(2.6, 0.45), 79.5) for _ in range(HOUR)] for _ in range(8)]
        held = [list(accumulate(each, max)) for each in batches]

        def script(t, gpu):
            return {"memory_used_bytes": held[gpu][t // 3] * GIB}

        assert alerts_of(scene(3 * HOUR, script, gpus=8, step=step)) == []

    def test_memory_that_jitters_near_full_is_no_leak(self):
        rng = random.Random(4)

        def script(t, gpu):
            return {"memory_used_bytes": rng.uniform(66, 79.9) * GIB}

        assert alerts_of(scene(6 * HOUR, script, gpus=8, step=15)) == []


class TestInputBound:
    def test_a_job_that_is_suddenly_starved_is_one_ticket(self):
        script = trains_then(lambda t: WAITING if t % 10 >= 3 and t < 40 * MINUTE else {})

        alerts = alerts_of(scene(50 * MINUTE, script))

        assert story(alerts) == [("input_bound", "info", [0, 1, 2, 3]), ("input_bound", "recovered", [0, 1, 2, 3])]
        assert seconds_in(alerts[0]) < 30 * MINUTE

    def test_a_job_that_is_starved_soon_after_compiling_is_found(self):
        def script(t, gpu):
            is_compiling, is_starved = t < 300 and t % 30 >= 2, t >= 430 and t % 10 >= 3
            return WAITING if is_compiling or is_starved else {}

        assert story(alerts_of(scene(25 * MINUTE, script, gpus=2))) == [("input_bound", "info", [0, 1])]

    def test_one_starved_rank_is_named_alone(self):
        def script(t, gpu):
            return WAITING if gpu == 2 and t > 10 * MINUTE and t % 10 >= 3 else {}

        assert story(alerts_of(scene(30 * MINUTE, script))) == [("input_bound", "info", [2])]

    def test_a_server_whose_traffic_ebbs_is_not_starved(self):
        assert alerts_of(scene(90 * MINUTE, lambda t, gpu: {"utilization_pct": min(100, 120 - t / 50)}, step=10)) == []

    def test_a_slow_evaluation_of_some_minutes_raises_nothing(self):
        script = trains_then(lambda t: WAITING if t % 10 >= 4 and t % 1800 < 480 else {})

        assert alerts_of(scene(2 * HOUR, script, step=3, gpus=1)) == []


class TestIdleAllocated:
    def test_a_gap_in_the_data_is_not_idle_time(self):
        before, after = (scene(40, lambda t, gpu: WAITING, step=10, start=start) for start in (0, 5 * HOUR))

        assert alerts_of(before, after) == []

    def test_a_job_that_stopped_working_is_a_ticket_until_it_ends(self):
        def script(t, gpu):
            return {"jobs": ["7"]} | (WAITING if t > HOUR else {}) if t < 3 * HOUR else IDLE

        alerts = alerts_of(scene(4 * HOUR, script, step=30))

        assert story(alerts) == [
            ("idle_allocated", "info", [0, 1, 2, 3]),
            ("idle_allocated", "recovered", [0, 1, 2, 3]),
        ]
        assert (alerts[0].started_at - at(HOUR)).total_seconds() == pytest.approx(0, abs=2 * MINUTE)

    def test_a_job_that_stalls_while_it_starts_up_is_no_server(self):
        def script(t, gpu):
            return ({} if t < 600 and t % 120 < 30 else WAITING) | {"memory_used_bytes": 0.79 * 80 * GIB}

        assert story(alerts_of(scene(100 * MINUTE, script, step=30, gpus=1))) == [("idle_allocated", "info", [0])]

    def test_it_is_found_at_one_sample_in_210_s(self):
        alerts = alerts_of(scene(2.5 * HOUR, trains_then(lambda t: WAITING, HOUR), step=210, gpus=1))

        assert story(alerts) == [("idle_allocated", "info", [0])]

    @pytest.mark.parametrize(
        "script",
        [
            pytest.param(
                lambda t, gpu: {} if t < HOUR and t % 170 < 40 else WAITING, id="a server after its last request"
            ),
            pytest.param(lambda t, gpu: WAITING | {"memory_used_bytes": 72 * GIB}, id="a server before its first"),
            pytest.param(lambda t, gpu: WAITING if t % HOUR < 20 * MINUTE else {}, id="pauses"),
            pytest.param(lambda t, gpu: IDLE, id="a free GPU"),
        ],
    )
    def test_waiting_by_design_raises_nothing(self, script):
        assert alerts_of(scene(5 * HOUR, script, step=30, gpus=1)) == []
