"""Computes readings from load and condition: power within its limit, the resulting clock, and temperature."""

import math

import numpy as np

from gpuvigil.schemas.metrics import MIB, ClockEvent
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.gangs import Gangs
from gpuvigil.simulator.hardware import Floats, Hardware
from gpuvigil.simulator.workloads import Load

# Power grows a little faster than the clock, since the voltage follows it.
POWER_EXPONENT = 1.3
CLOCK_STEP_MHZ = 15
CORE_LAG_S = 1.5
CHASSIS_LAG_S = 150.0
DAY_S = 86_400.0


class Physics:
    def __init__(self, hardware: Hardware, rng: np.random.Generator, step_s: float) -> None:
        self._hardware, self._rng, self._step_s = hardware, rng, step_s
        self._core_c = self._sink_c = hardware.idle_w * hardware.resistance
        self._temperature = hardware.inlet_c + self._core_c
        self._chassis_load = np.zeros((hardware.shape[0], 1))
        self._energy_j = rng.uniform(1e6, 1e9, hardware.shape)

    def step(self, now_s: float, load: Load, condition: Condition, gangs: Gangs) -> dict[str, Floats]:
        hardware, noise = self._hardware, self._noise
        inlet = hardware.inlet_c + hardware.daily_swing_c * math.sin(2 * math.pi * now_s / DAY_S)
        inlet = inlet + hardware.preheat_c * self._chassis_load + condition.warmer_air_c
        resistance = hardware.resistance * condition.resistance * load.hot_spot
        # Fans speed up with load, which flattens the rise of temperature.
        resistance = resistance * (1.08 - 0.1 * self._chassis_load)

        in_step = self._rng.random((hardware.shape[0], 1))[gangs.leader]
        chance = np.where(load.in_step, in_step, self._rng.random(hardware.shape))
        working_w, speed, reasons = self._throttle(load, condition, inlet, resistance)
        duty = load.duty * condition.duty * ~condition.hung * ~condition.off
        duty = duty * gangs.working_share(now_s, speed, load, condition)
        computing, resident = chance < duty, load.memory > 0
        resting_w = np.where(resident, hardware.context_w, hardware.idle_w)
        power = np.where(computing, working_w, resting_w) * noise(0.005)
        swing = condition.power_swing + condition.power_noise * self._rng.standard_normal(hardware.shape)
        power = np.maximum(power + computing * swing * hardware.limit_w, 0.5 * hardware.idle_w) * ~condition.off

        # A sample covers one second. The rest of a longer step is taken to run at the load's average power.
        seen = 1 / max(self._step_s, 1)
        mean_power = seen * power + (1 - seen) * (resting_w + duty * (working_w - resting_w)) * ~condition.off
        self._energy_j = (self._energy_j + mean_power * self._step_s) * ~condition.resets
        self._core_c = self._lag(self._core_c, power * resistance, CORE_LAG_S)
        self._sink_c = self._lag(self._sink_c, mean_power * resistance, hardware.sink_lag_s)
        chassis_load = (mean_power / hardware.limit_w).mean(-1, keepdims=True)
        self._chassis_load = self._lag(self._chassis_load, chassis_load, CHASSIS_LAG_S)
        self._temperature = inlet + self._core_c + hardware.sink_share * (self._sink_c - self._core_c)
        temperature = self._temperature + self._rng.normal(0, 0.4, hardware.shape)

        clock = np.where(computing, speed, condition.clock_cap) * hardware.max_clock_mhz
        clock = np.where(resident, clock, hardware.idle_clock_mhz)
        utilization = (computing | condition.hung) * np.minimum(100, 101.5 * noise(0.01))
        used = (load.memory + (1 - load.memory) * condition.leaked * resident) * hardware.memory_bytes
        fan = np.clip(30 + 1.1 * (inlet + self._sink_c - 40) + condition.fan_swing, 10, 100)
        return {
            "utilization_pct": utilization.round(),
            "memory_utilization_pct": (45 * computing * load.demand * noise(0.05)).round(),
            "memory_used_bytes": used // (2 * MIB) * (2 * MIB),
            "memory_total_bytes": hardware.memory_bytes,
            "temperature_c": temperature.round(),
            "max_operating_temperature_c": hardware.max_operating_c,
            "slowdown_temperature_c": hardware.slowdown_c,
            "power_w": power.round(2),
            "power_limit_w": (hardware.limit_w * condition.limit).round(),
            "default_power_limit_w": hardware.limit_w,
            "energy_j": self._energy_j.round(),
            "sm_clock_mhz": clock // CLOCK_STEP_MHZ * CLOCK_STEP_MHZ,
            "clock_event_reasons": np.where(computing, reasons, ClockEvent.IDLE.value) + condition.reasons,
            "fan_pct": np.where(hardware.has_fan, fan.round(), np.nan),
        }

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

    def _noise(self, share: float) -> Floats:
        return self._rng.normal(1, share, self._hardware.shape)
