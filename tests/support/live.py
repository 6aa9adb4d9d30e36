from itertools import count

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.telemetry import Tick
from tests.support.scenes import at, seconds_in


class Live:
    """Two telemetry partitions, whose broker stamps each record."""

    def __init__(self, **settings):
        registry = Registry(DetectionSettings(**settings))
        self._nodes = [NodeStage(partition, 2, registry=registry) for partition in (0, 1)]
        self.fleet, self._offsets = FleetStage(registry=registry), count()

    def append(self, entry, seconds, partition=0):
        logged = Logged(next(self._offsets), entry, at(seconds).timestamp())
        return self.fleet.process(self._nodes[partition].process([logged]))

    def tick(self, seconds):
        return [alert for partition in (0, 1) for alert in self.append(Tick(time=at(seconds)), seconds, partition)]

    def wait(self, start, end):
        return [alert for seconds in range(start, end, 10) for alert in self.tick(seconds)]

    def run(self, records, appended=seconds_in):
        return [
            alert for record in records for alert in self.append(record, appended(record)) + self.tick(appended(record))
        ]
