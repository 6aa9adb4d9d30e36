"""Debounces the fleet stage's scores. Only a GPU or a job that has scored as faulty has any state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuvigil.models.core.debounce import Counts, Hold, debounce
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.evidence import CERTAIN, add_evidence, steadied
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetWindow
from gpuvigil.models.settings import HoldSettings
from gpuvigil.schemas.kinds import category_of
from gpuvigil.schemas.summaries import Finding, Summary
from gpuvigil.schemas.telemetry import Gpu


class Score(NamedTuple):
    kind: str
    value: float
    hold: Hold
    explain: Callable[[], Diagnosis]
    standard_error: float | None = None  # as in a node detector's verdict


def fleet_hold(settings: HoldSettings, fire_samples: int) -> Hold:
    """Peers come and go between windows, so one healthy window does not cancel all the faulty ones."""
    return Hold(
        settings.fire_after_s,
        fire_samples,
        settings.resolve_after_s,
        resolve_windows=2,
        sound_cancels=3,
        resolve_slack=0,
    )


@state
class Suspect:
    since: float = stored("since")
    counts: Counts = stored("counts", factory=Counts)
    finding: Finding | None = stored("finding", default=None)
    evidence: float = stored("evidence", default=0.0)

    def update(
        self, score: float, seconds: float, samples: float, hold: Hold, error: float | None = None
    ) -> tuple[bool, bool]:
        """Whether it should now fire for the first time, and whether it is no longer a suspect."""
        is_certain = True
        if error is not None:
            self.evidence = float(add_evidence(self.evidence, score, error**2))
            score, is_certain = float(steadied(score, self.evidence)), self.evidence >= CERTAIN and score >= 1
        counts, faulty, fires, resolves = debounce(self.counts, score, seconds, samples, hold)
        self.counts = Counts(*map(float, counts))
        if self.finding:
            return False, bool(resolves)
        return bool(fires) and is_certain, not faulty and self.counts.faulty_s <= 0 and not self.evidence


@state
class GpuSuspects:
    by_node: dict[str, dict[tuple[str, int], Suspect]] = stored("by_node", factory=dict)  # then by kind and GPU index

    def findings(self) -> Iterator[Finding]:
        return (suspect.finding for own in self.by_node.values() for suspect in own.values() if suspect.finding)

    def update(self, summary: Summary, gpu: Gpu, score: Score, window: FleetWindow) -> None:
        gain = window.policy.tuning(score.kind, summary, gpu).gain
        value, error = score.value * gain, score.standard_error and score.standard_error * gain
        suspects, key = self.by_node.get(summary.node, {}), (score.kind, gpu.index)
        if value < 1 and key not in suspects:
            return
        suspect = self.by_node.setdefault(summary.node, suspects).setdefault(key, Suspect(summary.start.timestamp()))
        fires, is_over = suspect.update(value, summary.seconds, summary.samples, score.hold, error)
        if fires:
            suspect.finding = score.explain().as_finding(score.kind, summary.node, gpu, suspect.since)
        elif is_over:
            del suspects[key]

    def drop_departed(self, summary: Summary, window: FleetWindow) -> bool:
        """Ends the findings of a GPU that was replaced, and the workload findings of a job that has left.

        Returns whether the node still has suspects.
        """
        if not (suspects := self.by_node.pop(summary.node, None)):
            return False
        gpus = {gpu.index: gpu for gpu in summary.gpus}
        working = {index for group in window.groups[summary.node] for index in group.utilization}

        def applies(kind: str, index: int, finding: Finding | None) -> bool:
            if index not in gpus or not finding:
                return index in working
            same_job = index in working and finding.jobs == (gpus[index].jobs or [])
            return finding.subject.uuid == gpus[index].uuid and (category_of(kind) == "hardware" or same_job)

        if kept := {key: suspect for key, suspect in suspects.items() if applies(*key, suspect.finding)}:
            self.by_node[summary.node] = kept
        return bool(kept)
