"""The fleet's records, encoded once, to be published as a backlog or live, and in copies for a larger fleet."""

import json
import re
from collections.abc import Iterator
from datetime import datetime

from confluent_kafka import Producer

from benchmarks.speed import fleet
from gpuvigil.schemas.telemetry import Tick
from gpuvigil.schemas.timeline import as_recording

GPUS = 1000
NODES = GPUS // 8
_RECORDING = b'"recording":"backlog",'
_NAMES = re.compile(rb'("(?:node|uuid|job|id|rack)":"|"jobs":\[")')
_TIME = re.compile(rb'"time":"[^"]*"')


def producer(brokers: str) -> Producer:
    return Producer(
        {
            "bootstrap.servers": brokers,
            "enable.idempotence": True,
            "compression.type": "lz4",
            "partitioner": "murmur2_random",
            "queue.buffering.max.kbytes": 100_000,
            "log_level": 0,
        }
    )


def send(to: Producer, topic: str, value: bytes, key: bytes | None = None, partition: int = -1) -> None:
    while True:
        try:
            return to.produce(topic, value, key, partition=partition)
        except BufferError:
            to.poll(0.05)


class Tape:
    def __init__(self, seconds: int, step_s: int = 1) -> None:
        """Each name begins with an @, in whose place a copy has its number."""
        self.seconds: list[list[tuple[bytes, bytes]]] = [[] for _ in range(seconds)]
        self._ticks: dict[int, Tick] = {}
        for entry in as_recording(fleet.records(GPUS, seconds, step_s=step_s), "backlog"):
            second = round((entry.time - fleet.START).total_seconds())
            if isinstance(entry, Tick):
                self._ticks[second + entry.end] = entry
            else:
                self.seconds[second].append((f"@{entry.node}".encode(), _NAMES.sub(rb"\1@", entry.encode())))

    def copies(self, second: int, gpus: int) -> Iterator[tuple[bytes, bytes]]:
        for copy in range(gpus // GPUS):
            for key, value in self.seconds[second]:
                yield key.replace(b"@", b"%d" % copy), value.replace(b"@", b"%d" % copy)

    def live(self, second: int, gpus: int, now: datetime) -> list[tuple[bytes, bytes]]:
        return [each for copy in range(gpus // GPUS) for each in self.live_copy(second, copy, now.isoformat())]

    def live_copy(self, second: int, copy: int, now: str) -> Iterator[tuple[bytes, bytes]]:
        times, number = f'"time":"{now}","sent_at":"{now}"'.encode(), b"%d" % copy
        for key, value in self.seconds[second]:
            yield (
                key.replace(b"@", number),
                _TIME.sub(times, value.replace(_RECORDING, b"", 1), 1).replace(b"@", number),
            )

    def publish_backlog(self, brokers: str, topic: str, partitions: int, gpus: int, seconds: int) -> int:
        """As a recording. Returns the number of records, ticks included."""
        to, count = producer(brokers), 0
        for second in range(seconds + 1):
            tick = self._ticks.get(second)
            if second == seconds:
                tick = self._ticks[max(each for each in self._ticks if each < second)].model_copy(update={"end": True})
            for partition in range(partitions) if tick else ():
                send(to, topic, tick.encode(), partition=partition)
                count += 1
            for key, value in self.copies(second, gpus) if second < seconds else ():
                send(to, topic, value, key)
                count += 1
        to.flush()
        return count

    def publish_per_gpu(self, brokers: str, topic: str, seconds: int) -> int:
        """The same samples as the textbook has them: one record for each GPU."""
        to, count = producer(brokers), 0
        for second in range(seconds):
            for _, value in self.copies(second, GPUS):
                record = json.loads(value)
                for place, gpu in enumerate(record["gpus"]):
                    metrics = {name: values[place] for name, values in record["metrics"].items()}
                    sample = {"node": record["node"], "time": record["time"], **gpu, "metrics": metrics}
                    send(to, topic, json.dumps(sample, separators=(",", ":")).encode(), gpu["uuid"].encode())
                    count += 1
        to.flush()
        return count
