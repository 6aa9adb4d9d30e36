"""Turns the fleet stage's scores into findings that do not flap. Only suspects take any room."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpuvigil.models.core.debounce import SOUND_BELOW
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.detectors.base import Patience
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding, Summary
from gpuvigil.schemas.telemetry import Gpu


@dataclass
class Watch:
    since: float
    faulty_s: float = 0.0
    faulty_samples: float = 0.0
    sound_s: float = 0.0
    finding: Finding | None = None

    def weigh(self, score: float, seconds: float, samples: int, patience: Patience) -> bool | None:
        """True once it has been faulty for long enough, and False once it is over."""
        if score >= 1:
            self.faulty_s, self.faulty_samples, self.sound_s = self.faulty_s + seconds, self.faulty_samples + samples, 0
            is_due = self.faulty_s + 0.1 * seconds >= patience.fire_s and self.faulty_samples >= patience.fire_samples
            return is_due or None
        is_sound = score < SOUND_BELOW
        weight = 3 if is_sound else 1
        self.faulty_s -= weight * seconds
        self.faulty_samples -= weight * samples
        self.sound_s += seconds * is_sound
        is_over = self.sound_s >= max(patience.clear_s, 2 * seconds) if self.finding else self.faulty_s <= 0
        return False if is_over else None


@dataclass
class Watches:
    by_node: dict[str, dict[tuple[Kind, int], Watch]] = field(default_factory=dict)  # then by kind and GPU index

    def findings_on(self, node: str) -> list[Finding]:
        return [watch.finding for watch in self.by_node.get(node, {}).values() if watch.finding]

    def weigh(
        self,
        summary: Summary,
        gpu: Gpu,
        kind: Kind,
        score: float,
        patience: Patience,
        explain: Callable[[], Diagnosis],
        policy: Policy,
    ) -> None:
        tuning = policy.tuning(kind, summary.node, gpu.model, summary.labels)
        score *= tuning.sensitivity * tuning.enabled
        watches, key = self.by_node.get(summary.node, {}), (kind, gpu.index)
        if score < 1 and key not in watches:
            return
        watch = self.by_node.setdefault(summary.node, watches).setdefault(key, Watch(summary.start.timestamp()))
        verdict = watch.weigh(score, summary.seconds, summary.samples, patience)
        if verdict and not watch.finding:
            watch.finding = explain().as_finding(kind, summary.node, gpu, watch.since)
        elif verdict is False:
            del watches[key]

    def drop_what_has_left(self, summary: Summary, working: set[int]) -> None:
        """A GPU that was replaced takes its findings with it, and a job those of its workload."""
        gpus = {gpu.index: gpu for gpu in summary.gpus}

        def applies(kind: Kind, index: int, finding: Finding | None) -> bool:
            if index not in gpus or not finding:
                return index in working
            same_job = index in working and finding.jobs == (gpus[index].jobs or [])
            return finding.subject.uuid == gpus[index].uuid and (kind.category == "hardware" or same_job)

        watches = self.by_node.pop(summary.node, {})
        if kept := {key: watch for key, watch in watches.items() if applies(*key, watch.finding)}:
            self.by_node[summary.node] = kept
