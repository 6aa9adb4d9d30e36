"""All that the node stage knows of one node."""

from dataclasses import dataclass, field

import numpy as np

from gpuvigil.models.arrays import StoredFloats
from gpuvigil.models.facts.lost_gpus import LostGpus
from gpuvigil.models.facts.xid_table import XIDS
from gpuvigil.models.facts.xids import Xids
from gpuvigil.models.inventory import Inventory, Sample
from gpuvigil.models.node_clock import NodeClock
from gpuvigil.models.window_buffer import WindowBuffer
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Telemetry

Findings = dict[tuple[Kind, str], Finding]  # by kind and GPU key


@dataclass
class Learned:
    """The part that changes when a window is judged, which may be some records after it closed."""

    keys: list[str] = field(default_factory=list)
    rows: StoredFloats = field(default_factory=lambda: np.empty((0, 0)))
    findings: Findings = field(default_factory=dict)


@dataclass
class Node:
    name: str
    cluster: str
    recording: str | None
    time: float = -1.0
    heard_at: float = 0.0  # by the broker's clock
    driver_version: str | None = None
    event_times: list[float] = field(default_factory=list)
    clock: NodeClock = field(default_factory=NodeClock)
    inventory: Inventory = field(default_factory=Inventory)
    buffer: WindowBuffer = field(default_factory=WindowBuffer)
    lost: LostGpus = field(default_factory=LostGpus)
    xids: Xids = field(default_factory=Xids)
    facts: Findings = field(default_factory=dict)
    learned: Learned = field(default_factory=Learned)

    def check_facts(self, sample: Sample) -> bool:
        """Returns whether they changed."""
        self.lost.observe(sample)
        if not (self.facts or self.lost.suspects or self.xids.histories or sample.record.events):
            return False
        return self._update_facts(sample)

    def check_late_events(self, record: Telemetry) -> bool:
        """Counts the events of a record that came out of order as if they had come now."""
        sample = Sample(self.time, self.inventory.gpus, {}, record)
        self.lost.observe_events(sample)
        return self._update_facts(sample)

    def _update_facts(self, sample: Sample) -> bool:
        lost = self.lost.findings()
        self.xids.observe(sample, XIDS, lost)
        before = self.facts
        self.facts = {
            (finding.kind, key): finding
            for findings in (lost, self.xids.findings())
            for key, finding in findings.items()
        }
        return self.facts != before
