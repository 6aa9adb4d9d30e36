"""Both stages as workers run them, with lists for topics: they restart, lose their state, and gain partitions."""

from collections import defaultdict
from itertools import count

from gpuvigil.broker.publisher import partition_of
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.summaries import SUMMARY_ENTRY, Published
from gpuvigil.schemas.telemetry import Resolve, Tick, routing_key
from gpuvigil.schemas.timeline import as_recording
from tests.support.scenes import at, merged, seconds_in


class Site:
    def __init__(self, partitions=1, max_nodes=float("inf"), **settings):
        self.now, self.broker_clock_error_s = 0, 0
        self.partitions = self.collectors_partitions = partitions
        self.alerts, self.summaries, self.refused = [], [], 0
        self._max_nodes, self._offsets = max_nodes, defaultdict(count)
        self._registry = Registry(DetectionSettings(**settings))
        self.nodes = [self._node_stage(each) for each in range(partitions)]
        self.fleet = FleetStage(registry=self._registry)

    @property
    def latest(self):
        """What a subscriber keeps: the first record with the highest revision of each id."""
        kept = {}
        for alert in self.alerts:
            if alert.id not in kept or alert.revision > kept[alert.id].revision:
                kept[alert.id] = alert
        return list(kept.values())

    @property
    def open(self):
        return [alert for alert in self.latest if alert.state == "firing"]

    def run(self, *scenes):
        for record in merged(*scenes):
            self.wait_until(seconds_in(record))
            self.send(record)
        return self

    def wait_until(self, seconds):
        while self.now < seconds:
            self.now = min(self.now + 5, seconds)
            for partition in range(self.partitions):
                self._append(partition, Tick(time=at(self.now), partitions=self.partitions))

    def play_back(self, records):
        """As `collect --from` does."""
        for entry in as_recording(records, f"import-{len(self.alerts)}"):
            if isinstance(entry, Tick):
                for partition in range(self.partitions):
                    self._append(partition, entry.model_copy(update={"partitions": self.partitions}))
            else:
                self.send(entry)

    def resolve(self, alert, **options):
        for node in dict.fromkeys(subject.node for subject in alert.subjects):
            self.send(Resolve(time=at(self.now), node=node, alert=alert, **options))

    def obey(self, operation):
        self.alerts += self.fleet.process([SUMMARY_ENTRY.validate_json(operation.encode())])

    def restart(self, lose=(), silences=(), **settings):
        """`lose` names the stages, `node` and `fleet`, whose checkpoints and past input are gone, bar `silences`."""
        self._registry = Registry(DetectionSettings(**settings))
        snapshots = {each: stage.snapshot() for each, stage in enumerate(self.nodes) if "node" not in lose}
        self.nodes = [self._node_stage(each, snapshots.get(each)) for each in range(self.partitions)]
        self.fleet = FleetStage(None if "fleet" in lose else self.fleet.snapshot(), self._registry)
        for silence in silences:
            self.obey(silence)
        if "fleet" in lose:
            self.alerts += self.fleet.process([Published(cluster=alert.cluster, alert=alert) for alert in self.latest])

    def _node_stage(self, partition, snapshot=None):
        return NodeStage(partition, self.partitions, snapshot, self._registry, self._max_nodes, "log", partition_of)

    def send(self, entry):
        self._append(partition_of(routing_key(entry.node), self.collectors_partitions), entry)

    def _append(self, partition, entry):
        stage, stamp = self.nodes[partition], at(self.now + self.broker_clock_error_s).timestamp()
        outputs = stage.process([Logged(next(self._offsets[partition]), entry, stamp)])
        self.refused += len(stage.take_refused())
        self.summaries += [each for each in outputs if each.type == "summary"]
        self.alerts += self.fleet.process([SUMMARY_ENTRY.validate_json(each.encode()) for each in outputs])
        for forwarded in stage.take_forwarded():
            self._append(*forwarded)
