"""Entries by their alerts' ids, and by node, so that one node costs the same however many have alerts."""

from typing import Generic, Protocol, TypeVar

from gpuvigil.schemas.alerts import Alert


class _HasAlert(Protocol):
    alert: Alert


Entry = TypeVar("Entry", bound=_HasAlert)


class AlertTable(Generic[Entry]):
    """A subclass stores `by_id`. An entry's alert must keep its subjects while it is here."""

    by_id: dict[str, Entry]

    def __post_init__(self) -> None:
        self._ids_of: dict[str, set[str]] = {}
        for entry in self.by_id.values():
            self._index(entry.alert)

    def put(self, entry: Entry) -> Entry:
        self.pop(entry.alert.id)
        self.by_id[entry.alert.id] = entry
        self._index(entry.alert)
        return entry

    def pop(self, alert_id: str) -> Entry | None:
        entry = self.by_id.pop(alert_id, None)
        for node in {subject.node for subject in entry.alert.subjects} if entry else ():
            self._ids_of[node].remove(alert_id)
            if not self._ids_of[node]:
                del self._ids_of[node]
        return entry

    def of(self, node: str) -> list[Entry]:
        return [self.by_id[alert_id] for alert_id in sorted(self._ids_of.get(node, ()))]

    def alerts(self) -> list[Alert]:
        return [entry.alert for entry in self.by_id.values()]

    def _index(self, alert: Alert) -> None:
        for subject in alert.subjects:
            self._ids_of.setdefault(subject.node, set()).add(alert.id)
