"""Cleans and shortens an alert's text for messages of limited size."""

from collections.abc import Iterable, Sequence

from gpuvigil.schemas.alerts import Alert


def one_line(text: str, limit: int) -> str:
    """The text without control characters, cut to at most `limit` bytes."""
    plain = "".join(each if each.isprintable() else " " for each in text[: limit + 1]).encode()
    return plain.decode() if len(plain) <= limit else plain[: limit - 3].decode(errors="ignore") + "..."


def shortened_list(names: Sequence[str], count: int = 10) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if len(names) > count else "")


def distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def nodes_of(alert: Alert) -> list[str]:
    return distinct(subject.node for subject in alert.subjects)


def alert_details(alert: Alert) -> dict[str, str]:
    """The details to show beside the summary, each cut to 1,000 bytes."""
    gpus = [f"{each.node}/{each.gpu}" for each in alert.subjects if each.gpu is not None]
    parts = {
        "action": alert.action,
        "runbook": alert.runbook,
        "nodes": shortened_list(nodes_of(alert)),
        "gpus": shortened_list(gpus),
        "jobs": shortened_list(alert.jobs),
        "users": shortened_list(alert.users),
        "evidence": ", ".join(f"{name} = {value}" for name, value in alert.evidence.items()),
    }
    return {name: one_line(text, 1000) for name, text in parts.items() if text}
