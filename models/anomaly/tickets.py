"""Each GPU's last `anomaly` ticket, and the departures that operators have called normal."""

from collections.abc import Mapping, Sequence

from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.signals import NOTABLE, SIGNAL, Signal
from gpuvigil.schemas.alerts import Alert, Subject, key_of
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.units import DAY_S

RECURS_WITHIN_S = DAY_S
# A departure that was called normal counts again once it is this many times as large.
CLEARLY_WORSE = 1.5
MOST_ACCEPTED = 8


@state
class Ticket:
    node: str = stored("node")
    jobs: list[str] = stored("jobs")
    last_at: float = stored("last_at")  # when its GPU was last anomalous
    recurs: bool = stored("recurs", default=False)
    peaks: dict[str, float] = stored("peaks", factory=dict)  # by signal


@state
class Tickets:
    latest: dict[str, Ticket] = stored("latest", factory=dict)  # by GPU
    accepted: dict[str, list[Ticket]] = stored("accepted", factory=dict)

    def open(self, finding: Finding) -> None:
        key, since = key_of(finding.subject), finding.since.timestamp()
        recurs = key in self.latest and since - self.latest[key].last_at < RECURS_WITHIN_S
        self.latest[key] = Ticket(finding.subject.node, _workloads(finding.jobs), since, recurs)

    def recurs(self, key: str) -> bool:
        return key in self.latest and self.latest[key].recurs

    def note(self, key: str, sizes: Mapping[str, float], time: float) -> None:
        if ticket := self.latest.get(key):
            ticket.last_at = time
            for name, size in sizes.items():
                if abs(size) >= max(NOTABLE, abs(ticket.peaks.get(name, 0))):
                    ticket.peaks[name] = size

    def accept(self, alert: Alert, subject: Subject) -> None:
        """The alert's evidence stands in for a ticket that was lost with the stage's state."""
        key, features = key_of(subject), alert.evidence.get("features")
        sizes = {str(name): alert.evidence.get(str(name)) for name in (features if isinstance(features, list) else ())}
        told = {name: float(size) for name, size in sizes.items() if isinstance(size, int | float)}
        ticket = Ticket(subject.node, _workloads(alert.jobs), 0, peaks=told)
        # An old alert must not excuse what a later one is about.
        if (latest := self.latest.get(key)) and latest.peaks.keys() & told:
            ticket = self.latest.pop(key)
        self.accepted[key] = [*self.accepted.get(key, ()), ticket][-MOST_ACCEPTED:]

    def excuse(
        self, key: str, jobs: list[str], names: Sequence[str], point: Floats, signals: Mapping[str, Signal]
    ) -> None:
        """Sets the accepted departures in a GPU's point to zero. Those of a job's work hold only for that job."""
        for ticket in self.accepted.get(key, ()):
            is_same_job = not ticket.jobs or not set(ticket.jobs).isdisjoint(_workloads(jobs))
            for column, name in enumerate(name.removeprefix(SIGNAL) for name in names):
                applies = name in ticket.peaks and (is_same_job or not signals[name].is_of_the_work)
                if applies and 0 < point[column] / ticket.peaks[name] <= CLEARLY_WORSE:
                    point[column] = 0

    def forget(self, node: str) -> None:
        self.latest = {key: ticket for key, ticket in self.latest.items() if ticket.node != node}
        self.accepted = {key: own for key, own in self.accepted.items() if own[-1].node != node}


def _workloads(jobs: list[str]) -> list[str]:
    return sorted(set(map(workload_of, jobs)))
