"""The simulated faults, and harmless events that resemble faults."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.metrics import ClockEvent
from gpuvigil.schemas.units import HOUR_S, MINUTE_S
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.workloads import Span


class FaultStep(NamedTuple):
    """One step of one fault."""

    at: tuple[int, list[int]]  # the node and its GPUs, as an index
    size: float  # from 0, mild, to 1, severe
    age_s: float
    progress: float
    step_s: float

    def between(self, mild: float, severe: float) -> float:
        return mild + self.size * (severe - mild)

    def wave(self, period_s: float) -> float:
        return math.sin(2 * math.pi * self.age_s / period_s)


Effect = Callable[[Condition, FaultStep], None]


def _sets(**values: float | str | Callable[[FaultStep], float]) -> Effect:
    def effect(condition: Condition, now: FaultStep) -> None:
        for name, value in values.items():
            getattr(condition, name)[now.at] = value(now) if callable(value) else value

    return effect


def _logs(*codes: int, then: Effect | None = None) -> Effect:
    def effect(condition: Condition, now: FaultStep) -> None:
        node, gpus = now.at
        if now.age_s < now.step_s:
            condition.xids += [(node, gpu, code) for gpu in gpus for code in codes]
        if then:
            then(condition, now)

    return effect


def _swap(condition: Condition, now: FaultStep) -> None:
    node, gpus = now.at
    condition.off[node] = condition.resets[node] = now.progress < 0.9
    if now.progress >= 0.9 > now.progress * (1 - now.step_s / now.age_s):
        condition.swaps += [(node, gpu) for gpu in gpus]


def _idles_every_other_gpu(condition: Condition, now: FaultStep) -> None:
    condition.duty[now.at[0], 1::2] = 0.03


def _one_rank_dies(condition: Condition, now: FaultStep) -> None:
    """The fault has no severity, so its size picks the rank."""
    node, gpus = now.at
    condition.hung[now.at] = True
    condition.dead_rank[node, gpus[round(now.between(0, len(gpus) - 1))]] = len(gpus) > 1


def _air_temperature_rise(now: FaultStep) -> float:
    return now.between(14, 20) * min(now.age_s / (3 * MINUTE_S), 1)


class Scenario(NamedTuple):
    kind: Kind | None  # the alert that it should raise, if any
    effect: Effect
    shows_within_s: float = 1
    lasts_s: Span = (30 * MINUTE_S, 2 * HOUR_S)
    whole_node: bool = False
    from_the_start: bool = False
    needs_fan: bool = False
    needs_gang: bool = False  # a job on several nodes

    @property
    def needs_load(self) -> bool:
        return self.kind is not None and self.kind.category != "fleet"

    @property
    def needs_server(self) -> bool:
        """A desktop has no ECC, links or training job, so it only restarts or misreports."""
        return self.needs_load or self.kind not in (None, Kind.NODE_SILENT)

    @property
    def needs_single_readings(self) -> bool:
        """A mean of readings would hide the fault."""
        return self.kind in (Kind.POWER_UNSTABLE, Kind.FAN_UNSTABLE)


_INSTANT = (MINUTE_S, MINUTE_S)

SCENARIOS = {
    "falls_off_the_bus": Scenario(Kind.GPU_LOST, _logs(79, then=_sets(status="lost"))),
    "vanishes": Scenario(Kind.GPU_LOST, _sets(status="absent"), MINUTE_S),
    "freezes": Scenario(Kind.GPU_LOST, _sets(frozen=True), 3 * MINUTE_S),
    "driver_hangs": Scenario(Kind.DRIVER_STALLED, _sets(status="stalled"), MINUTE_S),
    "uncorrectable_error": Scenario(Kind.XID, _logs(48, 63, 45), lasts_s=_INSTANT),
    "firmware_timeout": Scenario(
        Kind.XID, _logs(119, then=_sets(status="stalled")), lasts_s=(5 * MINUTE_S, 30 * MINUTE_S)
    ),
    "bad_address": Scenario(Kind.APP_FAULT, _logs(31, 43), lasts_s=_INSTANT),
    "remap_failure": Scenario(Kind.MEMORY_ERRORS, _sets(remap_failed=1), MINUTE_S),
    "corrected_error_storm": Scenario(
        Kind.MEMORY_ERRORS, _sets(corrected_errors=lambda now: 10 ** now.between(0, 3)), 20 * MINUTE_S
    ),
    "cooling_failure": Scenario(
        Kind.OVERHEATING, _sets(resistance=lambda now: 1 + now.between(2.5, 3.5) * min(now.age_s / 30, 1)), 4 * MINUTE_S
    ),
    "poor_contact": Scenario(Kind.COOLING_DEGRADED, _sets(resistance=lambda now: now.between(1.3, 1.6)), 8 * MINUTE_S),
    "paste_dries": Scenario(
        Kind.COOLING_DEGRADED,
        _sets(resistance=lambda now: 1 + now.between(0.5, 0.7) * now.progress),
        24 * HOUR_S,
        (24 * HOUR_S, 36 * HOUR_S),
    ),
    "badly_mounted": Scenario(
        Kind.COOLING_DEGRADED, _sets(resistance=lambda now: now.between(2.2, 2.6)), 8 * MINUTE_S, from_the_start=True
    ),
    "clock_lock": Scenario(Kind.SLOW_GPU, _sets(clock_cap=lambda now: now.between(0.76, 0.56)), 4 * MINUTE_S),
    "power_brake": Scenario(
        Kind.SLOW_GPU, _sets(clock_cap=0.3, reasons=ClockEvent.POWER_BRAKE | ClockEvent.HARDWARE_SLOWDOWN), 4 * MINUTE_S
    ),
    "lowered_power_limit": Scenario(Kind.SLOW_GPU, _sets(limit=lambda now: now.between(0.65, 0.5)), 4 * MINUTE_S),
    "noisy_power": Scenario(Kind.POWER_UNSTABLE, _sets(power_noise=lambda now: now.between(0.08, 0.2)), 10 * MINUTE_S),
    "power_oscillates": Scenario(
        Kind.POWER_UNSTABLE,
        _sets(power_swing=lambda now: now.between(0.08, 0.2) * now.wave(now.between(7, 23))),
        10 * MINUTE_S,
    ),
    "fan_hunts": Scenario(
        Kind.FAN_UNSTABLE,
        _sets(fan_swing=lambda now: 12 * now.wave(now.between(25, 110))),
        15 * MINUTE_S,
        needs_fan=True,
    ),
    "pcie_narrows": Scenario(Kind.LINK_DEGRADED, _sets(pcie_width=0.25), 4 * MINUTE_S),
    "pcie_replays": Scenario(Kind.LINK_DEGRADED, _sets(pcie_replays=lambda now: now.between(1, 20)), 8 * MINUTE_S),
    "nvlink_errors": Scenario(Kind.LINK_DEGRADED, _sets(nvlink_errors=lambda now: now.between(0.2, 20)), 12 * MINUTE_S),
    "nvlink_drops": Scenario(Kind.LINK_DEGRADED, _sets(nvlinks_down=1), 4 * MINUTE_S),
    "port_flaps": Scenario(
        Kind.LINK_DEGRADED, _sets(port_down=lambda now: now.age_s % 300 < 40), 12 * MINUTE_S, whole_node=True
    ),
    "memory_leak": Scenario(
        Kind.OOM_RISK, _sets(leaked=lambda now: now.progress), 20 * MINUTE_S, (25 * MINUTE_S, 55 * MINUTE_S)
    ),
    "hang": Scenario(Kind.JOB_HUNG, _sets(hung=True), 9 * MINUTE_S, whole_node=True),
    "dead_rank": Scenario(Kind.JOB_HUNG, _one_rank_dies, 15 * MINUTE_S, whole_node=True),
    "slow_storage": Scenario(
        Kind.INPUT_BOUND,
        _sets(duty=lambda now: now.between(0.45, 0.15)),
        20 * MINUTE_S,
        (HOUR_S, 2 * HOUR_S),
        whole_node=True,
    ),
    "script_stops": Scenario(
        Kind.IDLE_ALLOCATED, _sets(duty=0), 65 * MINUTE_S, (1.5 * HOUR_S, 3 * HOUR_S), whole_node=True
    ),
    # The cores wait for memory at their full clock, so only the lower power shows this fault.
    "memory_clock_sticks": Scenario(Kind.ANOMALY, _sets(demand=lambda now: now.between(0.65, 0.5)), 10 * MINUTE_S),
    "air_warms": Scenario(
        Kind.COOLING_DEGRADED, _sets(warmer_air_c=_air_temperature_rise), 8 * MINUTE_S, whole_node=True
    ),
    "hot_node": Scenario(
        Kind.COOLING_DEGRADED,
        _sets(warmer_air_c=lambda now: now.between(20, 26)),
        5 * MINUTE_S,
        whole_node=True,
        from_the_start=True,
        needs_gang=True,
    ),
    "slow_node": Scenario(
        Kind.STRAGGLER,
        _sets(speed=lambda now: now.between(0.8, 0.6)),
        5 * MINUTE_S,
        whole_node=True,
        from_the_start=True,
        needs_gang=True,
    ),
    "busy_host": Scenario(
        Kind.STRAGGLER, _sets(host_speed=lambda now: now.between(0.7, 0.5)), 5 * MINUTE_S, needs_gang=True
    ),
    "congestion": Scenario(
        Kind.THROUGHPUT_DROP,
        _sets(congestion=lambda now: now.between(3.5, 5)),
        10 * MINUTE_S,
        whole_node=True,
        needs_gang=True,
    ),
    "uneven_work": Scenario(
        Kind.LOAD_IMBALANCE,
        _idles_every_other_gpu,
        30 * MINUTE_S,
        (HOUR_S, 2 * HOUR_S),
        whole_node=True,
        from_the_start=True,
    ),
    "other_driver": Scenario(Kind.DRIVER_DRIFT, _sets(other_driver=1), 4 * MINUTE_S, whole_node=True),
    "errors_multiply": Scenario(
        Kind.FAILURE_RISK,
        _sets(corrected_errors=lambda now: 2 ** (1 + now.age_s / (24 * HOUR_S)) / HOUR_S),
        96 * HOUR_S,
        (120 * HOUR_S, 144 * HOUR_S),
    ),
    "reboot": Scenario(
        Kind.NODE_SILENT,
        _sets(off=True, resets=True),
        4 * MINUTE_S,
        lasts_s=(5 * MINUTE_S, 3 * HOUR_S),
        whole_node=True,
    ),
    "gpu_swap": Scenario(Kind.NODE_SILENT, _swap, 4 * MINUTE_S, lasts_s=(HOUR_S, 3 * HOUR_S)),
    "counter_reset": Scenario(
        None, _sets(resets=lambda now: now.age_s < now.step_s), lasts_s=_INSTANT, whole_node=True
    ),
    "glitch": Scenario(None, _sets(glitched=lambda now: now.age_s < now.step_s), lasts_s=_INSTANT),
}
