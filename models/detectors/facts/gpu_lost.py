"""A GPU that is gone, however its source shows it.

NVML returns an error, the kernel logs it, and nvidia-smi leaves the GPU out. DCGM goes on serving
its last readings for days, except for memory and energy. A healthy, idle GPU can also give the same
readings for hours, so unchanged readings count only under load or when other series have vanished.
One that waits in a collective is busy and can repeat itself too, so low power needs a longer wait.
When all readings of a node stand still, it is their source that is slow or stuck.
"""

from operator import eq
from typing import Annotated, NamedTuple

from pydantic import PlainSerializer

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import ABSENT, WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import DetectorSettings, Seconds
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import FELL_OFF_THE_BUS, is_plausible
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Event, EventType, Readings, Resolve


class GpuLostSettings(DetectorSettings):
    kind = Kind.GPU_LOST

    absent_after_s: Seconds = 20
    frozen_after_s: Seconds = 120
    resolve_after_s: Seconds = 60


class Symptom(NamedTuple):
    name: str
    text: str
    records: int = 1


BUS = Symptom("xid_79", "fell off the bus (Xid 79)")
OFF_BUS = Symptom("off_bus", "fell off the bus")
INIT_FAILED = Symptom("init_failed", "is lost: the driver could not initialise it (RmInitAdapter failed)")
UNNAMED_INIT_FAILED = Symptom("init_failed", "has a GPU that the driver could not initialise (RmInitAdapter failed)")
# The NVIDIA driver cannot recover from the link reset that follows such an error.
PCIE_FATAL = Symptom("pcie_fatal", "was cut off by a fatal PCIe error (AER)")
ERROR = Symptom("nvml_error", "is lost: the driver can no longer reach it")
MISSING = Symptom("absent", "has stopped reporting, while its node has not", 2)
VANISHED = Symptom("series_vanished", "is gone: its memory is no longer reported, and the rest is frozen", 2)
FROZEN = Symptom("frozen", "is gone: its readings are frozen under load", 3)
FROZEN_AT_LOW_POWER = Symptom("frozen_at_low_power", "may be gone: its readings are frozen while it is busy", 6)

_LOGGED: dict[str, Symptom] = {
    EventType.OFF_BUS: OFF_BUS,
    EventType.INIT_FAILED: INIT_FAILED,
    EventType.PCIE_FATAL: PCIE_FATAL,
}

ACTIVE_PCT = 10
# A kernel that only waits draws well under this share of what the GPU can.
WORKING_SHARE = 0.5
# Taken for what a GPU can draw, if it reports no limit and has not yet drawn more.
TYPICAL_LIMIT_W = 300.0
LOW_POWER_WAITS = 4
VANISHED_S = 30.0
RECOVERY_RECORDS = 3
# A GPU is frozen once its source has brought new readings of the others this often.
REFRESHES = 2
MISSED_REFRESHES = 3
# Taken for the time between a source's refreshes, until two have been seen.
SLOWEST_REFRESH_S = 300.0

STUCK_SOURCE = Kind.NODE_SILENT, "source"
_CHECK_THE_SOURCE = (
    "Run nvidia-smi on the node. If its readings change, restart the exporter and DCGM's host engine. "
    "If it hangs or repeats itself too, drain the node and reboot it."
)


class KeyReadings(NamedTuple):
    power_w: float | None
    temperature_c: float | None
    sm_clock_mhz: float | None
    utilization_pct: float | None
    energy_j: float | None
    memory_used_bytes: float | None


NO_READINGS = KeyReadings(*[None] * len(KeyReadings._fields))


def _key_metrics(readings: Readings) -> Readings:
    return {name: readings[name] for name in KeyReadings._fields if name in readings}


@state
class Suspect:
    symptom: str | None = stored("symptom", default=None)
    since: float = stored("since", default=0.0)
    records: int = stored("records", default=0)
    memory_vanished: bool = stored("memory_vanished", default=False)
    finding: Finding | None = stored("finding", default=None)
    alive_since: float = stored("alive_since", default=0.0)
    alive_records: int = stored("alive_records", default=0)
    logged_at: float = stored("logged_at", default=0.0)
    reloaded_at: float | None = stored("reloaded_at", default=None)  # when the driver next loaded
    refreshes: int = stored("refreshes", default=0)  # of its source, since its symptom began


@state
class Source:
    """When any reading of the node last changed."""

    refreshed_at: float | None = stored("refreshed_at", default=None)
    refresh_s: float = stored("refresh_s", default=SLOWEST_REFRESH_S)
    stuck: Finding | None = stored("stuck", default=None)

    def note_refresh(self, time: float) -> None:
        if self.refreshed_at is not None:
            self.refresh_s = time - self.refreshed_at
        self.refreshed_at, self.stuck = time, None


@state
class GpuLost(FactDetector):
    suspects: dict[str, Suspect] = stored("suspects", factory=dict)
    previous: Annotated[Readings, PlainSerializer(_key_metrics)] = stored("previous", factory=dict)
    previous_keys: list[str] = stored("previous_keys", factory=list)
    previous_time: float = stored("previous_time", default=0.0)
    # How long this source repeats a reading when all is well: an exporter may serve from a cache.
    usual_repeat_s: float = stored("usual_hold_s", default=0.0)
    # Power in whole watts can stand still under a cap. With decimals it never does.
    has_decimal_power: bool = stored("fine_power", default=False)
    peak_w: float = stored("peak_w", default=0.0)
    source: Source = stored("source", factory=Source)

    @property
    def was_busy(self) -> bool:
        """In the last readings."""
        return any((each or 0) >= ACTIVE_PCT for each in self.previous.get("utilization_pct", ()))

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if self.suspects:
            self._observe_reloads(sample, policy)
        for event in sample.record.events:
            self._observe_event(event, sample, policy)
        if sample.all_answer or (sample.has_readings and not sample.record.driver_status):
            self._observe_readings(sample, policy)
        if not (self.suspects or self.source.stuck):
            return {}
        lost: Findings = {
            (Kind.GPU_LOST, key): suspect.finding for key, suspect in self.suspects.items() if suspect.finding
        }
        return lost | {STUCK_SOURCE: self.source.stuck} if self.source.stuck else lost

    def dismiss(self, command: Resolve, key: str) -> None:
        if command.alert.kind == Kind.GPU_LOST and key == WHOLE_NODE:
            self.suspects.pop(key, None)

    def _observe_event(self, event: Event, sample: Sample, policy: Policy) -> None:
        is_xid = event.type == EventType.XID and event.code == FELL_OFF_THE_BUS
        if not (symptom := BUS if is_xid else _LOGGED.get(event.type)):
            return
        key = sample.key_of(event)
        if symptom is INIT_FAILED and _answers(sample, key):
            return  # a later attempt succeeded
        if key == WHOLE_NODE:
            if symptom is not INIT_FAILED:
                return
            symptom = UNNAMED_INIT_FAILED
        suspect = self.suspects.setdefault(key, Suspect())
        suspect.logged_at, suspect.reloaded_at = sample.time, None
        self._add_symptom(suspect, symptom, sample, key, policy)
        if is_xid and (finding := suspect.finding) and finding.evidence["seen_by"] in (OFF_BUS.name, PCIE_FATAL.name):
            evidence = finding.evidence | {"xids": [FELL_OFF_THE_BUS]}
            text = BUS.text + " after a fatal PCIe error" * (evidence["seen_by"] == PCIE_FATAL.name)
            suspect.finding = finding.model_copy(update={"text": text, "evidence": evidence})

    def _observe_reloads(self, sample: Sample, policy: Policy) -> None:
        """Where no readings can show that a GPU is back, a driver that loads with no new complaint does."""
        has_addresses = any(gpu.pci for gpu in sample.gpus.values())
        for key, suspect in list(self.suspects.items()):
            if key in sample.gpus or (has_addresses and key != WHOLE_NODE):
                continue
            if suspect.reloaded_at is None:
                suspect.reloaded_at = sample.time if sample.has_reloaded_driver_since(suspect.logged_at) else None
            elif not sample.record.events:
                settings = policy.settings(GpuLostSettings, sample.record, None)
                if sample.time - suspect.reloaded_at >= settings.resolve_after_s:
                    del self.suspects[key]

    def _observe_readings(self, sample: Sample, policy: Policy) -> None:
        keys = list(sample.gpus)
        if self.suspects:
            self._follow_addresses(sample)
            self.suspects = {key: suspect for key, suspect in self.suspects.items() if sample.still_has(key)}
        if keys != self.previous_keys:
            self.previous = {}
        elif any(sample.metrics.get(name) != self.previous.get(name) for name in KeyReadings._fields):
            self.source.note_refresh(sample.time)
        if not self.has_decimal_power:
            self.has_decimal_power = any(watts % 1 > 0 for watts in sample.metrics.get("power_w", ()) if watts)
        for watts in sample.metrics.get("power_w", ()):
            if watts and watts > self.peak_w and is_plausible("power_w", watts):
                self.peak_w = watts
        if not self._all_is_well(sample):
            now, before = _key_readings(sample.metrics, len(keys)), _key_readings(self.previous, len(keys))
            for place, key in enumerate(keys):
                self._examine(sample, place, key, now[place], before[place], policy)
        self.previous, self.previous_keys, self.previous_time = sample.metrics, keys, sample.time

    def _follow_addresses(self, sample: Sample) -> None:
        """A GPU that only the kernel log had named stays lost if its first reading says so too."""
        for key in list(self.suspects):
            if (own := sample.current_key(key)) not in self.suspects and sample.gpus[own].status:
                self.suspects[own] = suspect = self.suspects.pop(key)
                suspect.finding = suspect.finding and suspect.finding.model_copy(
                    update={"subject": sample.subject(own)}
                )

    def _all_is_well(self, sample: Sample) -> bool:
        power = sample.metrics.get("power_w", (None,))
        return sample.all_answer and not (
            self.suspects
            or None in power
            or any(map(eq, power, self.previous.get("power_w", ())))
            or ("memory_used_bytes" in self.previous and None in sample.metrics.get("memory_used_bytes", (None,)))
        )

    def _examine(
        self, sample: Sample, place: int, key: str, now: KeyReadings, before: KeyReadings, policy: Policy
    ) -> None:
        gpu = sample.gpus[key]
        if gpu.status == "stalled":
            return
        suspect = self.suspects.pop(key, None) or Suspect()
        suspect.memory_vanished = now.memory_used_bytes is None and (
            suspect.memory_vanished or before.memory_used_bytes is not None
        )
        symptom = self._symptom(gpu.status, now, before, suspect)
        if symptom is FROZEN:
            symptom = self._how_frozen(now, sample.metrics, place)

        if symptom:
            self._add_symptom(suspect, symptom, sample, key, policy)
        else:
            if suspect.symptom == FROZEN.name and not suspect.finding:
                self.usual_repeat_s = self.previous_time - suspect.since
            suspect.symptom = None
            if suspect.finding and now not in (before, NO_READINGS):
                _recover(suspect, sample.time, policy.settings(GpuLostSettings, sample.record, gpu))
        if suspect.symptom or suspect.finding or suspect.memory_vanished:
            self.suspects[key] = suspect

    def _symptom(self, status: str | None, now: KeyReadings, before: KeyReadings, suspect: Suspect) -> Symptom | None:
        if status == "lost":
            return ERROR
        if status == ABSENT or (now == NO_READINGS and (before != NO_READINGS or suspect.symptom)):
            return MISSING
        if now != before or now.power_w is None:
            return None
        if suspect.memory_vanished and now.energy_j is None:
            return VANISHED
        should_move = self.has_decimal_power or now.energy_j is not None
        return FROZEN if should_move and (now.utilization_pct or 0) >= ACTIVE_PCT else None

    def _how_frozen(self, now: KeyReadings, readings: Readings, place: int) -> Symptom | None:
        """An energy counter rises on any GPU that is alive. Without one, the power and the memory traffic decide."""
        limit_w, traffic = (_reading(readings, name, place) for name in ("power_limit_w", "memory_utilization_pct"))
        is_at_work = (now.power_w or 0) > WORKING_SHARE * (limit_w or max(self.peak_w, TYPICAL_LIMIT_W))
        if now.energy_j is not None or is_at_work:
            return FROZEN
        # With no memory traffic it is waiting for another rank, and `job_hung` times that.
        return None if traffic == 0 else FROZEN_AT_LOW_POWER

    def _add_symptom(self, suspect: Suspect, symptom: Symptom, sample: Sample, key: str, policy: Policy) -> None:
        if suspect.symptom != symptom.name:
            stands_still = symptom in (VANISHED, FROZEN, FROZEN_AT_LOW_POWER)
            suspect.since = self.previous_time if stands_still else sample.time
            suspect.symptom, suspect.records, suspect.refreshes = symptom.name, 0, 0
        suspect.records += 1
        suspect.refreshes += self.source.refreshed_at == sample.time
        suspect.alive_records = 0
        settings = policy.settings(GpuLostSettings, sample.record, sample.gpus.get(key))
        frozen_s = max(settings.frozen_after_s, MISSED_REFRESHES * self.usual_repeat_s)
        wait_s = {
            MISSING: settings.absent_after_s,
            VANISHED: VANISHED_S,
            FROZEN: frozen_s,
            FROZEN_AT_LOW_POWER: max(frozen_s, LOW_POWER_WAITS * settings.frozen_after_s),
        }.get(symptom, 0)
        if suspect.finding or suspect.records < symptom.records or sample.time - suspect.since < wait_s:
            return
        evidence: Evidence = {"seen_by": symptom.name}
        if symptom is BUS:
            evidence["xids"] = [FELL_OFF_THE_BUS]
        diagnosis = Diagnosis(Severity.CRITICAL, Action.REBOOT, symptom.text, evidence)
        if symptom in (FROZEN, FROZEN_AT_LOW_POWER) and suspect.refreshes < REFRESHES:
            self._judge_source(suspect, diagnosis, sample, key)
            return
        if symptom is FROZEN_AT_LOW_POWER:
            diagnosis = diagnosis._replace(severity=Severity.WARNING, action=Action.INSPECT)
        suspect.finding = diagnosis.as_fact(Kind.GPU_LOST, sample, key, suspect.since)

    def _judge_source(self, suspect: Suspect, frozen: Diagnosis, sample: Sample, key: str) -> None:
        """Busy GPUs do not all freeze at once. With only one, the GPU and its source cannot be told apart."""
        source = self.source
        still_since = max(suspect.since, source.refreshed_at or 0)
        if source.stuck or sample.time - still_since < MISSED_REFRESHES * source.refresh_s:
            return
        doubt = frozen._replace(severity=Severity.WARNING, action=Action.INSPECT, runbook=_CHECK_THE_SOURCE)
        if sum((each or 0) >= ACTIVE_PCT for each in sample.metrics["utilization_pct"]) > 1:
            doubt = doubt._replace(text="repeats the same readings for all its busy GPUs: their source is stuck")
            source.stuck = doubt.as_fact(Kind.NODE_SILENT, sample, WHOLE_NODE, still_since)
        else:
            doubt = doubt._replace(text="may be gone: its readings are frozen while it is busy")
            suspect.finding = doubt.as_fact(Kind.GPU_LOST, sample, key, suspect.since)


def _answers(sample: Sample, key: str) -> bool:
    if key not in sample.gpus or sample.gpus[key].status or sample.record.driver_status:
        return False
    return _key_readings(sample.metrics, len(sample.gpus))[list(sample.gpus).index(key)] != NO_READINGS


def _reading(readings: Readings, metric: str, place: int) -> float | None:
    return readings[metric][place] if metric in readings else None


def _key_readings(readings: Readings, gpus: int) -> list[KeyReadings]:
    """Those of each GPU."""
    return list(map(KeyReadings, *(readings.get(name) or [None] * gpus for name in KeyReadings._fields)))


def _recover(suspect: Suspect, time: float, settings: GpuLostSettings) -> None:
    if not suspect.alive_records:
        suspect.alive_since = time
    suspect.alive_records += 1
    if suspect.alive_records >= RECOVERY_RECORDS and time - suspect.alive_since >= settings.resolve_after_s:
        suspect.finding = None
