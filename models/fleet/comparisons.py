"""The detectors that look at all nodes at once, run for one window."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpuvigil.models.detectors.fleet import load_imbalance as imbalance
from gpuvigil.models.detectors.fleet.load_imbalance import Explain, Imbalance
from gpuvigil.models.detectors.fleet.suspects import Watches
from gpuvigil.models.detectors.fleet.throughput_drop import Throughput
from gpuvigil.models.detectors.fleet.unlike_peers import compare
from gpuvigil.models.features.gpu_groups import Load, loads_of
from gpuvigil.models.features.peers import Fleet
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.summaries import Finding, Summary

# No sensitivity can raise a lower score to 1.
LEAST_SUSPECT = 0.1
FURTHEST_AHEAD_S = 3600.0


@dataclass
class Comparisons:
    loads: dict[str, list[Load]] = field(default_factory=dict)  # each node's latest
    watches: Watches = field(default_factory=Watches)
    imbalance: Imbalance = field(default_factory=Imbalance)
    throughput: Throughput = field(default_factory=Throughput)

    def judge(
        self, summaries: Sequence[Summary], now: float, is_healthy: Callable[[str, int], bool], policy: Policy
    ) -> Fleet:
        """With sparse samples nodes close their windows at different times, so a load stands until its next."""
        for summary in summaries:
            # A load from the far future would stand for the present forever.
            is_timely = summary.time.timestamp() < now + FURTHEST_AHEAD_S
            self.loads[summary.node] = loads_of(summary, self.loads.get(summary.node, ())) if is_timely else []
        fleet = Fleet(load for _, loads in sorted(self.loads.items()) for load in loads if load.until >= now)
        unbalanced = self.imbalance.judge(fleet, now, is_healthy)
        for summary in summaries:
            self._weigh(summary, fleet, unbalanced, now, policy)
        self.throughput.judge(summaries, fleet, now, policy)
        return fleet

    def findings(self) -> dict[str, list[Finding]]:
        found = defaultdict(list, {node: self.watches.findings_on(node) for node in self.watches.by_node})
        for finding in self.throughput.findings():
            found[finding.subject.node].append(finding)
        return found

    def forget(self, node: str) -> None:
        self.loads.pop(node, None)
        self.watches.by_node.pop(node, None)

    def _weigh(
        self, summary: Summary, fleet: Fleet, unbalanced: dict[int, Explain], now: float, policy: Policy
    ) -> None:
        loads, gpus = self.loads[summary.node], {gpu.index: gpu for gpu in summary.gpus}
        if is_watched := summary.node in self.watches.by_node:
            self.watches.drop_what_has_left(summary, {index for load in loads for index in load.utilization})
        for load in (load for load in loads if load.until >= now):
            jobs = gpus[next(iter(load.utilization))].jobs
            compared = compare(load, fleet, jobs[0] if jobs else None)
            telling = [each for each in compared if is_watched or each.score >= LEAST_SUSPECT]
            scores = [(index, score) for score in telling for index in load.judged]
            if is_watched or id(load) in unbalanced:
                scores += imbalance.scores(load, unbalanced.get(id(load)))
            for index, score in scores:
                self.watches.weigh(summary, gpus[index], *score, policy)
