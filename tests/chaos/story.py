"""A simulated fleet with many faults, told to Kafka in parts."""

from confluent_kafka import Producer

from gpuvigil.schemas.telemetry import Event
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.simulator.demo_faults import DEMO_FAULTS
from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import Fleet
from tests.support.commands import eventually
from tests.support.topics import read_json, wait_until_processed

PARTITIONS = 3
XIDS = (31, 63, 13, 48, 94)


def entries(gpus, seconds):
    """Only a baseline that has survived shows the late fault. The Xids put alerts all along the log."""
    late = Fault("poor_contact", node=5, gpus=[1], start_s=seconds - 500, seconds=500, size=0.3)
    records = list(Fleet(gpus, 3, [*DEMO_FAULTS, late]).records(seconds))
    on_last_nodes = [place for place, record in enumerate(records) if int(record.node[-3:]) >= 6]
    for number, place in enumerate(on_last_nodes[::37]):
        event = Event(type="xid", gpu=number // 7 % 8, code=XIDS[number % len(XIDS)])
        records[place] = records[place].model_copy(update={"events": [event]})
    return list(as_recording(records, "chaos"))


def revisions(alerts):
    return {(alert["id"], alert["revision"]) for alert in alerts}


class Story:
    def __init__(self, kafka, prefix, entries):
        self._brokers, self._prefix, self.entries = kafka.plain, prefix, entries
        self._told = 0

    def write(self, keys_and_values):
        """A record with no key goes to every partition."""
        config = {"bootstrap.servers": self._brokers, "enable.idempotence": True, "compression.type": "lz4"}
        producer = Producer(config | {"log_level": 0, "message.max.bytes": 10_000_000})
        for key, value in keys_and_values:
            for partition in [-1] if key else range(PARTITIONS):
                producer.produce(f"{self._prefix}.telemetry", value, key, partition=partition)
        assert producer.flush(60) == 0

    def tell(self, share, meddle=lambda records: records):
        """The next part."""
        part = self.entries[self._told : self._told + round(share * len(self.entries))]
        self._told += len(part)
        self.write(meddle([(getattr(entry, "node", None), entry.encode()) for entry in part]))

    def tell_and_see_it_heard(self, share):
        self.tell(share)
        recent = self.entries[self._told - 400].time.isoformat().replace("+00:00", "Z")

        def has_caught_up():
            return any(each.get("recording") and each.get("time", "") >= recent for each in self.read("summaries"))

        eventually(has_caught_up, "a worker to catch up")

    def alerts_at_the_end(self):
        self.tell(1)
        wait_until_processed(self._brokers, self._prefix)
        return self.read("alerts")

    def read(self, topic):
        return read_json(self._brokers, f"{self._prefix}.{topic}")
