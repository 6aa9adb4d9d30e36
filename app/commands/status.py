from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.display import plural
from gpuvigil.on_call import describe_silence, show
from gpuvigil.schemas.answers import ClusterStatus, Status
from gpuvigil.serve.client import Server
from gpuvigil.sinks.text import shortened_list

SILENCES_SHOWN = 3


def status(
    cluster: options.OnlyCluster = None,
    as_json: options.Json = False,
    url: options.Url = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Say on one screen how the fleet stands, and whether the pipeline keeps up."""
    settings = load_settings(config, topic_prefix=topic_prefix, url=url)
    answer = Server(settings).ask("status", Status, cluster=cluster)
    show([answer], _lines(answer), as_json=as_json)


def _lines(answer: Status) -> Iterator[str]:
    for problem in answer.pipeline_problems:
        yield f"Pipeline: {problem}. Alerts may be missing."
    if answer.heartbeat_at and not answer.pipeline_problems:
        age_s = (datetime.now(UTC) - answer.heartbeat_at).total_seconds()
        yield f"Pipeline: keeps up. All telemetry until {age_s:.0f} s ago has been judged."
    if not answer.clusters:
        yield "No node has reported yet."
    for cluster in answer.clusters:
        yield ""
        yield from _cluster_lines(cluster)


def _cluster_lines(status: ClusterStatus) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in status.open_alerts.items()) or "none"
    size = f"{plural(status.gpus, 'GPU')} on {plural(status.nodes, 'node')}"
    yield f"{status.cluster}: {status.verdict.upper()}. {size}. Open alerts: {counts}."
    for alert in status.gravest:
        notes = ["suppressed"] * alert.suppressed + [
            f"acked by {name}" for name in [status.acked_by.get(alert.id)] if name
        ]
        yield f"  {alert.severity:<8}  {alert.id[:8]}  {alert.summary}" + f" ({', '.join(notes)})" * bool(notes)
    if (more := sum(status.open_alerts.values()) - len(status.gravest)) > 0:
        yield f"  and {more:,} more: gpuvigil alerts --open"
    yield from _nodes("Out of service", status.out)
    yield from _nodes("Not repaired, with no open alert", status.unrepaired)
    yield from _nodes("Silent", status.silent)
    for kind, nodes in status.blind.items():
        yield from _nodes(f"Blind to {kind}", nodes)
    for silence in status.silences[:SILENCES_SHOWN]:
        yield f"  Silence {describe_silence(silence)}"
    if status.silences[SILENCES_SHOWN:]:
        yield "  and more: gpuvigil silence --list"


def _nodes(title: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"  {title}: {shortened_list(names)}"
