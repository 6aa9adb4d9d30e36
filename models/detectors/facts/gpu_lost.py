"""A GPU that is gone, however its source shows it.

NVML returns an error, the kernel logs Xid 79, and nvidia-smi leaves the GPU out. DCGM goes on serving
its last readings for days, less its memory and energy. A sound, idle GPU can repeat itself for hours
too, so unchanged readings count only under load or when other series have vanished.
"""

from dataclasses import dataclass, field
from operator import eq
from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.inventory import ABSENT, Sample
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import FELL_OFF_THE_BUS
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Readings


class Symptom(NamedTuple):
    name: str
    text: str
    seconds: float = 0
    records: int = 1


BUS = Symptom("xid_79", "fell off the bus (Xid 79)")
ERROR = Symptom("nvml_error", "is lost: the driver can no longer reach it")
MISSING = Symptom("absent", "has stopped reporting, while its node has not", 20, 2)
VANISHED = Symptom("series_vanished", "is gone: its memory is no longer reported, and the rest is frozen", 30, 2)
FROZEN = Symptom("frozen", "is gone: its readings are frozen under load", 120, 3)

LOADED_PCT = 50
RECOVERY_S = 60.0
RECOVERY_RECORDS = 3


class Vitals(NamedTuple):
    power_w: float | None
    temperature_c: float | None
    sm_clock_mhz: float | None
    utilization_pct: float | None
    energy_j: float | None
    memory_used_bytes: float | None


NO_VITALS = Vitals(*[None] * len(Vitals._fields))


@dataclass
class Suspicion:
    symptom: str | None = None
    since: float = 0.0
    records: int = 0
    memory_vanished: bool = False
    finding: Finding | None = None
    alive_since: float = 0.0
    alive_records: int = 0


@dataclass
class LostGpus:
    suspects: dict[str, Suspicion] = field(default_factory=dict)
    previous: Readings = field(default_factory=dict)
    previous_keys: list[str] = field(default_factory=list)
    previous_time: float = 0.0
    # How long this source repeats itself when all is well: an exporter may serve from a cache.
    usual_hold_s: float = 0.0
    # Power in whole watts can stand still under a cap. With decimals it never does.
    fine_power: bool = False

    def findings(self) -> dict[str, Finding]:
        return {key: suspect.finding for key, suspect in self.suspects.items() if suspect.finding}

    def observe(self, sample: Sample) -> None:
        self.observe_events(sample)
        if sample.record.driver_status:
            return
        keys = list(sample.gpus)
        if self.suspects:
            self.suspects = {key: suspect for key, suspect in self.suspects.items() if sample.still_has(key)}
        if keys != self.previous_keys:
            self.previous = {}
        if not self.fine_power:
            self.fine_power = any(watts % 1 > 0 for watts in sample.metrics.get("power_w", ()) if watts)
        if not self._all_is_well(sample):
            for place, key in enumerate(keys):
                self._examine(sample, place, key)
        self.previous = {name: sample.metrics[name] for name in Vitals._fields if name in sample.metrics}
        self.previous_keys, self.previous_time = keys, sample.time

    def observe_events(self, sample: Sample) -> None:
        for event in sample.record.events:
            if event.type == "xid" and event.code == FELL_OFF_THE_BUS and (key := sample.key_of(event)):
                self._worsen(self.suspects.setdefault(key, Suspicion()), BUS, sample, key)

    def _all_is_well(self, sample: Sample) -> bool:
        power = sample.metrics.get("power_w", (None,))
        return not (
            self.suspects
            or None in power
            or any(map(eq, power, self.previous.get("power_w", ())))
            or ("memory_used_bytes" in self.previous and None in sample.metrics.get("memory_used_bytes", (None,)))
            or any(gpu.status for gpu in sample.gpus.values())
        )

    def _examine(self, sample: Sample, place: int, key: str) -> None:
        gpu = sample.gpus[key]
        if gpu.status == "stalled":
            return
        now, before = _vitals(sample.metrics, place), _vitals(self.previous, place)
        suspect = self.suspects.pop(key, None) or Suspicion()
        suspect.memory_vanished = now.memory_used_bytes is None and (
            suspect.memory_vanished or before.memory_used_bytes is not None
        )
        symptom = self._symptom(gpu.status, now, before, suspect)

        if symptom:
            self._worsen(suspect, symptom, sample, key)
        else:
            if suspect.symptom == FROZEN.name and not suspect.finding:
                self.usual_hold_s = self.previous_time - suspect.since
            suspect.symptom = None
            if suspect.finding and now not in (before, NO_VITALS):
                _recover(suspect, sample.time)
        if suspect.symptom or suspect.finding or suspect.memory_vanished:
            self.suspects[key] = suspect

    def _symptom(self, status: str | None, now: Vitals, before: Vitals, suspect: Suspicion) -> Symptom | None:
        if status == "lost":
            return ERROR
        if status == ABSENT or (now == NO_VITALS and (before != NO_VITALS or suspect.symptom)):
            return MISSING
        if now != before or now.power_w is None:
            return None
        if suspect.memory_vanished and now.energy_j is None:
            return VANISHED
        should_move = self.fine_power or now.energy_j is not None
        return FROZEN if should_move and (now.utilization_pct or 0) >= LOADED_PCT else None

    def _worsen(self, suspect: Suspicion, symptom: Symptom, sample: Sample, key: str) -> None:
        if suspect.symptom != symptom.name:
            stands_still = symptom in (VANISHED, FROZEN)
            suspect.since = self.previous_time if stands_still else sample.time
            suspect.symptom, suspect.records = symptom.name, 0
        suspect.records += 1
        suspect.alive_records = 0
        wait_s = max(symptom.seconds, 3 * self.usual_hold_s) if symptom is FROZEN else symptom.seconds
        if not suspect.finding and suspect.records >= symptom.records and sample.time - suspect.since >= wait_s:
            evidence: Evidence = {"seen_by": symptom.name}
            if symptom is BUS:
                evidence["xids"] = [FELL_OFF_THE_BUS]
            diagnosis = Diagnosis(Severity.CRITICAL, Action.REBOOT, symptom.text, evidence)
            suspect.finding = diagnosis.as_fact(Kind.GPU_LOST, sample, key, suspect.since)


def _vitals(readings: Readings, place: int) -> Vitals:
    return Vitals(*(readings[name][place] if name in readings else None for name in Vitals._fields))


def _recover(suspect: Suspicion, time: float) -> None:
    if not suspect.alive_records:
        suspect.alive_since = time
    suspect.alive_records += 1
    if suspect.alive_records >= RECOVERY_RECORDS and time - suspect.alive_since >= RECOVERY_S:
        suspect.finding = None
