"""Real Kafka, and workers on it."""

import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuvigil.broker.topics import DEFAULT_PARTITIONS, Topics
from tests.support.commands import GPUVIGIL, Background, run
from tests.support.kafka import Kafka

PARTITIONS = DEFAULT_PARTITIONS


class Pipeline:
    """A fresh set of topics."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self.brokers = kafka, kafka.plain
        self.topics = Topics(f"bench-{secrets.token_hex(4)}")
        self._env = {"GPUVIGIL_BROKERS": self.brokers, "GPUVIGIL_TOPIC_PREFIX": self.topics.prefix}
        self._started: list[Background] = []
        run("topics", env=self._env)

    def start_worker(self, **settings: object) -> Background:
        return self.start("process", **settings)

    def start(self, *arguments: object, **settings: object) -> Background:
        folder = Path(tempfile.mkdtemp(dir=self._kafka.folder))
        env = self._env | {f"GPUVIGIL_{name.upper()}": value for name, value in settings.items()}
        self._started.append(Background(folder, arguments, env | {"GPUVIGIL_STATE_DIR": folder}, GPUVIGIL))
        return self._started[-1]

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._started:
            worker.kill()
        admin = self._kafka.admin()
        for deletion in admin.delete_topics(list(self.topics.configs())).values():
            deletion.result()


@contextmanager
def real_kafka() -> Iterator[Kafka]:
    with tempfile.TemporaryDirectory() as folder:
        kafka = Kafka(Path(folder))
        try:
            kafka.start()
            yield kafka
        finally:
            kafka.kill()


def peak_mb(worker: Background) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())[1]) * 1024 / 1e6
