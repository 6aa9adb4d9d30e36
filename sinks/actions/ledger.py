"""The actions topic, which is both the audit trail and all the memory that actions have."""

import logging
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError

from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.actions import ActionRecord, Outcome
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.sinks.shared import Shared

log = logging.getLogger(__name__)

HOLD, RELEASE, COMMAND, SIGNAL = "hold", "release", "command", "signal"
AT_THE_CAP = "the cap is reached"


class Cause(NamedTuple):
    alert_id: str
    revision: int

    @classmethod
    def of(cls, alert: Alert) -> "Cause":
        return cls(alert.id, alert.revision)


@dataclass
class Hold:
    """A node that gpuvigil has taken out of service."""

    cause: Cause
    reason: str
    since: float
    steps: dict[str, Outcome] = field(default_factory=dict)


class Ledger:
    """A dry run and the real thing keep apart, so that neither takes the other's word for what was done."""

    def __init__(self, shared: Shared, cluster: str, *, dry_run: bool) -> None:
        self._shared, self._cluster, self.dry_run = shared, cluster, dry_run
        self._topic = Topics(shared.kafka.topic_prefix).actions
        self.holds: dict[str, Hold] = {}
        # By alert: the nodes that have been held for it, and the jobs that have been seen to.
        self.served: dict[str, set[tuple[str, str]]] = {}
        # By revision and node, or None for all of them.
        self.refusals: dict[Cause, dict[str | None, str]] = {}
        self._load()

    def write(
        self,
        action: str,
        outcome: Outcome,
        cause: Cause,
        reason: str,
        *,
        node: str | None = None,
        job: str | None = None,
    ) -> None:
        """Returns once Kafka has it."""
        record = ActionRecord(
            time=datetime.now(UTC),
            cluster=self._cluster,
            action=action,
            outcome=outcome,
            dry_run=self.dry_run,
            reason=reason,
            node=node,
            job=job,
            **cause._asdict(),
        )
        self._shared.publisher.deliver(self._topic, record.encode(), self._cluster, self._shared.stop)
        self._shared.metrics.actions.labels(action, outcome).inc()
        self._apply(record)
        subject = " ".join(filter(None, ("Dry run:" * self.dry_run, action, job or node, outcome)))
        if outcome == "failed" or reason.startswith(AT_THE_CAP):
            log.warning("%s: %s.", subject, reason)
        elif outcome == "done" or (outcome == "refused" and (node or job)):
            log.info("%s: %s.", subject, reason)

    def _load(self) -> None:
        with closing(TopicReader(self._shared.kafka, self._topic, self._shared.stop)) as reader:
            for stored in reader.to_the_end():
                try:
                    record = ActionRecord.model_validate_json(stored.value)
                except ValidationError as error:
                    self._pass_over(stored.offset, first_problem(error))
                    continue
                if (record.cluster, record.dry_run) == (self._cluster, self.dry_run):
                    self._apply(record)

    def _pass_over(self, offset: int, problem: str) -> None:
        if problem.startswith("schema_version"):
            raise GpuvigilError(f"{self._topic} has records of a later release. Upgrade this copy of notify.")
        log.warning("Skipped a record of %s at offset %d: %s", self._topic, offset, problem)

    def _apply(self, record: ActionRecord) -> None:
        cause, node = Cause(record.alert_id, record.revision), record.node or ""
        if record.action == SIGNAL:
            self.served.setdefault(record.alert_id, set()).add((SIGNAL, record.job or ""))
        elif record.action == HOLD and record.outcome == "refused":
            self.refusals.setdefault(cause, {})[record.node] = record.reason
        elif record.action == HOLD:
            self.served.setdefault(record.alert_id, set()).add((HOLD, node))
            self.holds.setdefault(node, Hold(cause, record.reason, record.time.timestamp()))
        elif record.action == RELEASE:
            self.holds.pop(node, None)
            for served in self.served.values():
                served.discard((HOLD, node))
        elif node in self.holds:
            self.holds[node].steps[record.action] = record.outcome
