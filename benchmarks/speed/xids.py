"""Puts Xids into a live fleet's records, and times their alerts."""

import json
import random
import threading
import time
from collections.abc import Iterable

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks.speed.rig import PARTITIONS, Pipeline
from benchmarks.speed.tape import Tape

_NO_EVENTS, _XID = b'"events":[]', b'"events":[{"type":"xid","gpu":0,"code":48}]'


class Xids:
    def __init__(self, pipeline: Pipeline, tape: Tape) -> None:
        self._pipeline, self._tape, self._stop = pipeline, tape, threading.Event()
        self.logged_at: dict[str, float] = {}
        self._alerted_at: dict[str, float] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def lost(self) -> int:
        return len(self.logged_at.keys() - self._alerted_at)

    def unlucky_nodes(self, gpus: int, count: int) -> list[bytes]:
        """The simulator's own faults would swallow some of these Xids, or add others."""
        has_a_fault = {key[1:] for second in self._tape.seconds for key, value in second if _is_faulty(value)}
        sound = [key for key, _ in self._tape.copies(0, gpus) if key.lstrip(b"0123456789") not in has_a_fault]
        return random.Random(0).sample(sound, count)

    def log(self, node: bytes, record: bytes, now: float) -> bytes:
        self.logged_at[node.decode()] = now
        return record.replace(_NO_EVENTS, _XID)

    def delays_s(self, nodes: Iterable[str]) -> list[float]:
        return [self._alerted_at[node] - self.logged_at[node] for node in nodes if node in self._alerted_at]

    def close(self) -> None:
        self._stop.set()
        self._listener.join()

    def _listen(self) -> None:
        consumer = Consumer({"bootstrap.servers": self._pipeline.brokers, "group.id": "unused", "log_level": 0})
        topic = self._pipeline.topics.alerts
        consumer.assign([TopicPartition(topic, each, OFFSET_BEGINNING) for each in range(PARTITIONS)])
        while not self._stop.is_set():
            if (message := consumer.poll(0.1)) and (alert := json.loads(message.value()))["kind"] == "xid":
                self._alerted_at.setdefault(alert["subjects"][0]["node"], time.time())
        consumer.close()


def _is_faulty(value: bytes) -> bool:
    return _NO_EVENTS not in value or b'"status"' in value or value.count(b'"uuid"') < 8
