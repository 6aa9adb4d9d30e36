"""What has been learned about one node's GPUs, and the findings that its windows gave."""

from dataclasses import dataclass, field

import numpy as np

from gpuvigil.models.core import debounce as latch
from gpuvigil.models.core import window
from gpuvigil.models.core.arrays import Floats, StoredFloats
from gpuvigil.models.core.gpu_state import Declaration, Layout, Memory
from gpuvigil.models.detectors.registry import DETECTORS
from gpuvigil.models.features import baselines, trends
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding

OWNERS: dict[str, Declaration] = {
    "window": window.REMEMBERS,
    **baselines.REMEMBERS,
    "trends": trends.REMEMBERS,
    **{detector.kind: detector.remembers for detector in DETECTORS},
    **{f"{detector.kind}.latch": latch.REMEMBERS for detector in DETECTORS},
}
LAYOUT = Layout(OWNERS)
_ONE_LATCH = Layout({"latch": latch.REMEMBERS})

# For the kinds that the fleet stage finds.
_RELEARNED: dict[str, tuple[str, ...]] = {Kind.ANOMALY: ("thermal", "clock"), Kind.FAILURE_RISK: ("trends",)}

Findings = dict[tuple[Kind, str], Finding]  # by kind and GPU key


def all_latches(rows: Floats) -> Memory:
    """A view in which each field has a first axis of detectors. Their latches end the row, one after another."""
    latches = rows[..., -len(DETECTORS) * len(latch.REMEMBERS) :].reshape(*rows.shape[:2], len(DETECTORS), -1)
    return Memory(_ONE_LATCH, latches.transpose(2, 0, 1, 3), "latch")


@dataclass
class Learned:
    """It changes when a window is judged, which may be some records after the window closed."""

    keys: list[str] = field(default_factory=list)
    rows: StoredFloats = field(default_factory=lambda: np.empty((0, 0)))
    findings: Findings = field(default_factory=dict)

    def rows_for(self, keys: list[str]) -> Floats:
        """A new GPU starts with a blank memory, and one that was replaced takes its findings with it."""
        if keys != self.keys:
            rows = LAYOUT.blank(len(keys))
            for place, key in enumerate(keys):
                if key in self.keys:
                    rows[place] = self.rows[self.keys.index(key)]
            self.keys, self.rows = keys, rows
            self.findings = {(kind, key): found for (kind, key), found in self.findings.items() if key in keys}
        return self.rows

    def dismiss(self, kind: str, key: str, *, relearn: bool) -> None:
        if key not in self.keys:
            return
        row = self.rows[self.keys.index(key)]
        forgotten = _RELEARNED.get(kind, ())
        for detector in (each for each in DETECTORS if each.kind == kind):
            self.findings.pop((detector.kind, key), None)
            # A fault that shows only under load is tried afresh by the next load. Any other would
            # fire again with the very next window, so it is accepted until it ends or grows worse.
            accept = relearn or not detector.patience.needs_like_load
            latch.dismiss(Memory(LAYOUT, row, f"{kind}.latch"), accept=accept)
            forgotten = detector.relearns
        for owner in forgotten if relearn else ():
            Memory(LAYOUT, row, owner).forget()
