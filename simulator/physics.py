"""Computes readings from load and condition: power within its limit, the resulting clock, and temperature."""

import math

import numpy as np

from gpuvigil.schemas.metrics import ClockEvent
from gpuvigil.schemas.units import DAY_S, MIB
from gpuvigil.simulator.allocator import Allocator
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.fans import Fans
from gpuvigil.simulator.gangs import Gangs
from gpuvigil.simulator.hardware import Floats, Hardware
from gpuvigil.simulator.load import Load
from gpuvigil.simulator.sampling import Sampling
from gpuvigil.simulator.transients import Transients

# Power grows a little faster than the clock, since the voltage follows it.
POWER_EXPONENT = 1.3
CLOCK_STEP_MHZ = 15
CORE_LAG_S = 1.5
CHASSIS_LAG_S = 150.0
# A ripple in power is mostly over before the core has warmed.
RIPPLE_HEAT_SHARE = 0.4


class Physics:
    def __init__(self, hardware: Hardware, sampling: Sampling, rng: np.random.Generator, step_s: float) -> None:
        self._hardware, self._sampling, self._rng, self._step_s = hardware, sampling, rng, step_s
        self._allocator = Allocator(hardware.shape, rng, step_s)
        self._transients = Transients(hardware.shape, rng, step_s)
        self._fans = Fans(hardware, rng)
        self._core_c = self._sink_c = hardware.idle_w * hardware.resistance
        self._temperature = hardware.inlet_c + self._core_c
        self._chassis_load = np.zeros((hardware.shape[0], 1))
        self._energy_j = rng.uniform(1e6, 1e9, hardware.shape)

    def step(self, now_s: float, load: Load, condition: Condition, gangs: Gangs) -> dict[str, Floats]:
        hardware, sampling, noise = self._hardware, self._sampling, self._noise
        inlet = self._inlet(now_s) + condition.warmer_air_c
        resistance = hardware.resistance * condition.resistance * load.hot_spot
        # Fans speed up with load, which flattens the rise of temperature.
        resistance = resistance * (1.08 - 0.1 * self._chassis_load)

        in_step = self._rng.random((hardware.shape[0], 1))[gangs.leader]
        chance = np.where(load.in_step, in_step, self._rng.random(hardware.shape))
        working_w, speed, reasons = self._throttle(load, condition, inlet, resistance)
        duty = load.duty * condition.duty * ~condition.hung * ~condition.off
        duty = duty * gangs.working_share(now_s, speed, load, condition)
        busy, resident = sampling.busy_share(duty, chance), load.memory > 0
        waiting_pct = np.where(condition.hung, 100.0 * ~condition.dead_rank, load.waiting_pct)

        resting_w = np.where(resident, hardware.context_w, hardware.idle_w)
        # A GPU that spins does the same thing all the time, so its power barely moves.
        power_noise = np.where(waiting_pct == 100, 0.001 * (1 - load.constant_power), 0.005)
        power = (resting_w + busy * (working_w - resting_w)) * noise(power_noise)
        swing = condition.power_swing + condition.power_noise * self._rng.standard_normal(hardware.shape)
        power = np.maximum(power + busy * swing * hardware.limit_w, 0.5 * hardware.idle_w) * ~condition.off
        ripple = busy * sampling.scatter * self._transients.power(load)
        ripple_w = ripple * hardware.limit_w

        # A sample covers one second. The rest of a longer step is taken to run at the load's average power.
        seen = 1 / max(self._step_s, 1)
        mean_power = seen * power + (1 - seen) * (resting_w + duty * (working_w - resting_w)) * ~condition.off
        self._energy_j = (self._energy_j + mean_power * self._step_s) * ~condition.resets
        temperature = self._heat(power + RIPPLE_HEAT_SHARE * ripple_w, mean_power, inlet, resistance)

        read_speed = np.minimum(speed * (1 + sampling.scatter * self._transients.clock(load)), condition.clock_cap)
        clock = (busy * read_speed + (1 - busy) * condition.clock_cap) * hardware.max_clock_mhz
        clock = np.where(resident, clock, hardware.idle_clock_mhz)
        utilization = busy * np.minimum(100, 101.5 * noise(0.01)) + (1 - busy) * waiting_pct
        memory = self._allocator.step(load, condition.hung)
        used = (memory + (1 - memory) * condition.leaked * resident) * hardware.memory_bytes + hardware.display_bytes
        reasons = np.where(busy > 0, reasons, ClockEvent.IDLE.value * (waiting_pct == 0))
        return {
            "utilization_pct": sampling.whole(utilization),
            "memory_utilization_pct": sampling.whole(45 * (busy * np.minimum(load.demand, 1.3) + ripple) * noise(0.05)),
            "memory_used_bytes": sampling.memory(used // (2 * MIB) * (2 * MIB)),
            "memory_total_bytes": hardware.memory_bytes,
            "temperature_c": sampling.whole(temperature),
            "max_operating_temperature_c": hardware.max_operating_c,
            "slowdown_temperature_c": hardware.slowdown_c,
            "power_w": (power + ripple_w).round(2),
            "power_limit_w": (hardware.limit_w * condition.limit).round(),
            "default_power_limit_w": hardware.limit_w,
            "energy_j": self._energy_j.round(),
            "sm_clock_mhz": np.where(sampling.is_averaged, clock.round(), clock // CLOCK_STEP_MHZ * CLOCK_STEP_MHZ),
            "clock_event_reasons": reasons + condition.reasons,
            "fan_pct": self._fans.step(now_s, self._temperature, inlet + self._sink_c, condition.fan_swing),
        }

    def _inlet(self, now_s: float) -> Floats:
        hardware = self._hardware
        daily = hardware.daily_swing_c * math.sin(2 * math.pi * now_s / DAY_S)
        cycle = hardware.air_swing_c / 2 * np.sin(2 * math.pi * now_s / hardware.air_period_s + hardware.air_phase)
        inlet: Floats = hardware.inlet_c + (daily + cycle) + hardware.preheat_c * self._chassis_load
        return inlet

    def _heat(self, power: Floats, mean_power: Floats, inlet: Floats, resistance: Floats) -> Floats:
        """Warms the core, the heat sink and the chassis for one step, and returns the temperature as it is read."""
        hardware, sink_before_c = self._hardware, self._sink_c
        self._core_c = self._lag(self._core_c, power * resistance, CORE_LAG_S)
        sink_target_c = self._fans.sink_rise_c(mean_power * resistance, inlet)
        self._sink_c = self._lag(self._sink_c, sink_target_c, hardware.sink_lag_s)
        chassis_load = (mean_power / hardware.limit_w).mean(-1, keepdims=True)
        self._chassis_load = self._lag(self._chassis_load, chassis_load, CHASSIS_LAG_S)
        self._temperature = inlet + self._core_c + hardware.sink_share * (self._sink_c - self._core_c)
        # A mean of readings shows the heat sink as it was halfway through the step.
        behind_c = self._sampling.is_averaged * hardware.sink_share * (self._sink_c - sink_before_c) / 2
        read: Floats = self._temperature - behind_c + 0.4 * self._rng.standard_normal(hardware.shape)
        return read

    def _throttle(self, load: Load, condition: Condition, inlet: Floats, resistance: Floats) -> tuple[Floats, ...]:
        """The power and the share of the maximum clock while computing, and the clock event reason that limits them."""
        hardware = self._hardware
        wanted = np.maximum(
            load.demand * condition.demand * hardware.limit_w * hardware.power_factor * self._noise(0.02)
            - hardware.context_w,
            1,
        )
        too_hot = self._temperature >= hardware.max_operating_c - 1
        thermal_limit_w = np.where(too_hot, (hardware.max_operating_c + 1 - inlet) / resistance, np.inf)
        allowed = np.minimum(0.985 * hardware.limit_w * condition.limit, thermal_limit_w)
        sustainable_speed = (np.maximum(allowed - hardware.context_w, 1) / wanted) ** (1 / POWER_EXPONENT)
        speed = np.clip(sustainable_speed, 0.1, condition.clock_cap) * condition.speed
        cause = np.where(too_hot, ClockEvent.SOFTWARE_THERMAL.value, ClockEvent.POWER_CAP.value)
        return (
            hardware.context_w + wanted * speed**POWER_EXPONENT,
            speed,
            cause * (sustainable_speed < condition.clock_cap),
        )

    def _lag(self, value: Floats, target: Floats, time_constant_s: Floats | float) -> Floats:
        result: Floats = target + (value - target) * np.exp(-self._step_s / time_constant_s)
        return result

    def _noise(self, share: Floats | float) -> Floats:
        return 1 + share * self._rng.standard_normal(self._hardware.shape)
