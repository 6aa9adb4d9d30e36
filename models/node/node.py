"""All that the node stage knows of one node."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuvigil.models.core.inventory import WHOLE_NODE, Inventory, Sample
from gpuvigil.models.core.window_buffer import WindowBuffer
from gpuvigil.models.detectors.facts.driver_stalled import Stalls
from gpuvigil.models.detectors.facts.gpu_lost import LostGpus
from gpuvigil.models.detectors.facts.ports import Ports
from gpuvigil.models.detectors.facts.sxid import Switches
from gpuvigil.models.detectors.facts.xid import Xids
from gpuvigil.models.node.activity import Silence
from gpuvigil.models.node.clock import NodeClock
from gpuvigil.models.node.window_state import Findings, Learned
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.summaries import Origin
from gpuvigil.schemas.surroundings import Job
from gpuvigil.schemas.telemetry import Resolve, Telemetry

REMEMBERED_EVENT_RECORDS = 64

NodeKey = tuple[str, str | None, str]


class About(NamedTuple):
    """What the node's latest record said of the node itself."""

    driver_version: str | None = None
    labels: dict[str, str] | None = None
    uptime_s: float | None = None
    jobs: list[Job] | None = None

    def later_by(self, seconds: float) -> "About":
        return self if self.uptime_s is None else self._replace(uptime_s=self.uptime_s + seconds)


@dataclass
class Node:
    name: str
    cluster: str
    recording: str | None
    time: float = -1.0
    heard_at: float = 0.0  # by the broker's clock
    about: About = field(default_factory=About)
    event_times: list[float] = field(default_factory=list)
    clock: NodeClock = field(default_factory=NodeClock)
    inventory: Inventory = field(default_factory=Inventory)
    buffer: WindowBuffer = field(default_factory=WindowBuffer)
    lost: LostGpus = field(default_factory=LostGpus)
    xids: Xids = field(default_factory=Xids)
    switches: Switches = field(default_factory=Switches)
    stalls: Stalls = field(default_factory=Stalls)
    ports: Ports = field(default_factory=Ports)
    silence: Silence = field(default_factory=Silence)
    facts: Findings = field(default_factory=dict)
    learned: Learned = field(default_factory=Learned)

    @property
    def key(self) -> NodeKey:
        return self.cluster, self.recording, self.name

    def describe(self, record: Telemetry) -> None:
        uptime_s = (record.time - record.booted_at).total_seconds() if record.booted_at else None
        driver_version = record.driver_version or self.about.driver_version
        self.about = About(driver_version, record.labels, uptime_s, record.jobs or self.about.jobs)

    def heading(self, origin: Origin, time: float, about: About) -> dict[str, Any]:
        """The fields that every report of this node has."""
        booted_at = None if about.uptime_s is None else utc(min(max(time - about.uptime_s, 0), time))
        identity = {"cluster": self.cluster, "recording": self.recording, "node": self.name, "labels": about.labels}
        return identity | {"origin": origin, "time": utc(time), "booted_at": booted_at, "jobs": about.jobs}

    def is_first_sight(self, record: Telemetry, *, is_overtaken: bool) -> bool:
        """Of a record with events. One from before all that are remembered is taken for a repeat."""
        seen, time = self.event_times, record.time.timestamp()
        if time in seen or (is_overtaken and len(seen) == REMEMBERED_EVENT_RECORDS and time < min(seen)):
            return False
        self.event_times = [*seen, time][-REMEMBERED_EVENT_RECORDS:]
        return True

    def check_facts(self, sample: Sample, policy: Policy) -> bool:
        """Returns whether they changed."""
        self.lost.observe(sample)
        self.stalls.observe(sample)
        self.ports.observe(sample)
        troubles = (self.facts, self.lost.suspects, self.xids.histories, self.stalls.stalls, self.ports.finding)
        has_news = sample.record.events or any(sample.metrics.get("recovery_action", ()))
        return bool(has_news or any(troubles)) and self._update_facts(sample, policy)

    def check_events(self, record: Telemetry, time: float, policy: Policy) -> bool:
        """As `check_facts`, for a record that has no readings, or came too late for them to count."""
        sample = Sample(time, self.inventory.gpus, {}, record)
        self.lost.observe_events(sample)
        return self._update_facts(sample, policy)

    def check_silence(self, time: float, policy: Policy) -> bool:
        """Returns whether it is silent."""
        if self.silence.pass_time(time, policy.silent_after_s, is_live=not self.recording):
            last = Telemetry(node=self.name, time=utc(self.time), gpus=[])
            self.silence.diagnose(Sample(self.time, self.inventory.gpus, {}, last))
            self.facts = self.facts | {(Kind.NODE_SILENT, key): each for key, each in self.silence.findings().items()}
        return self.silence.finding is not None

    def hear(self) -> bool:
        """Any record counts, however late. Returns whether the node was silent."""
        was_silent = self.silence.finding is not None
        self.silence.hear()
        if was_silent:
            self.facts = {key: each for key, each in self.facts.items() if each.kind is not Kind.NODE_SILENT}
        return was_silent

    def dismiss(self, command: Resolve) -> None:
        """A lost GPU or a stall stays a fact for as long as it lasts; the fleet stage keeps it closed."""
        kind = command.alert.kind
        for subject in (each for each in command.alert.subjects if each.node == self.name):
            key = self.inventory.key_of(subject)
            if key is None:
                continue
            self.learned.dismiss(kind, key, relearn=command.relearn)
            if kind in (Kind.XID, Kind.APP_FAULT):
                self.xids.dismiss(key, forget_repeats=command.relearn)
                if key == WHOLE_NODE:
                    self.switches = Switches()
            elif kind == Kind.LINK_DEGRADED and key == WHOLE_NODE and command.relearn:
                self.ports = Ports()

    def _update_facts(self, sample: Sample, policy: Policy) -> bool:
        lost = self.lost.findings()
        self.xids.observe(sample, policy.xids, lost)
        self.switches.observe(sample, has_lost_a_gpu=bool(lost))
        xids = self.xids.findings()
        self.stalls.forget({*lost, *(key for key, finding in xids.items() if finding.severity is Severity.CRITICAL)})
        before = self.facts
        self.facts = {
            (finding.kind, key): finding
            for findings in (lost, xids, self.switches.findings(), self.stalls.findings(), self.ports.findings())
            for key, finding in findings.items()
        }
        return self.facts != before


class ClosedWindow(NamedTuple):
    """A window, and its node as it stood when the window closed."""

    node: Node
    buffer: WindowBuffer
    facts: Findings
    about: About
    origin: Origin
    time: float
