"""Whether a node is fit for work, and how the fleet stands. An unknown node is never called fit."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuvigil.history import operations
from gpuvigil.history.present import FleetState, ReceivedSummary
from gpuvigil.history.rows import natural_sort_key
from gpuvigil.history.store import Store
from gpuvigil.schemas.alerts import UNREPAIRED, Alert, name_of
from gpuvigil.schemas.answers import ClusterStatus, NodeFitness, Status
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.faults import covers_repair, makes_unfit, shows_repair
from gpuvigil.schemas.kinds import VITAL, Kind, Resolution, Severity
from gpuvigil.schemas.node_names import node_set

GRAVEST = 5


def fitness_of(store: Store, clusters: Sequence[str], names: str) -> list[NodeFitness]:
    """A node that is named outright is listed even if nothing is known of it."""
    wanted, present, found = node_set(names), store.present, []
    problems = list(pipeline_problems(present))
    for cluster in clusters:
        alerts: dict[str, list[Alert]] = defaultdict(list)
        for alert in (*present.current_alerts_of(cluster), *_ended_unrepaired(store, cluster)):
            for node in {subject.node for subject in alert.subjects}:
                alerts[node].append(alert)
        seen, newest = (
            {received.summary.node: received for received in present.nodes_of(cluster)},
            present.newest(cluster),
        )
        # A retired node may be gone for good, so no pattern finds it.
        present_nodes = (node for node, own in alerts.items() if any(not alert.resolution for alert in own))
        nodes = {*seen, *present_nodes, *(node for node in alerts if node in wanted.names)}
        for node in sorted(filter(wanted.has, nodes), key=natural_sort_key):
            own = _without_repaired(store, seen[node]) if node in seen else None
            found.append(_fitness(cluster, node, own, alerts[node], problems, newest))
    listed, unheard = {fitness.node for fitness in found}, ["gpuvigil has no readings of it"]
    return found + [
        NodeFitness(cluster="", node=node, fitness="unknown", reasons=unheard)
        for node in wanted.names
        if node not in listed
    ]


def status_of(store: Store, clusters: Sequence[str]) -> Status:
    problems, beat_at = list(pipeline_problems(store.present)), store.present.heartbeat_at()
    configs = {*store.present.configs.values()}
    differing = [f"the workers run {len(configs)} different configs"] * (len(configs) > 1)
    return Status(
        clusters=[_cluster_status(store, cluster, can_tell=not problems) for cluster in clusters],
        pipeline_problems=problems + differing,
        heartbeat_at=utc(beat_at) if beat_at else None,
    )


def pipeline_problems(present: FleetState) -> Iterator[str]:
    if outage := present.outage():
        yield outage.cause + (f" (since {utc(outage.since):%Y-%m-%d %H:%M} UTC)" if outage.since else "")


def _fitness(
    cluster: str, node: str, seen: ReceivedSummary | None, alerts: list[Alert], problems: list[str], newest: float
) -> NodeFitness:
    firing = [alert for alert in alerts if alert.state == "firing"]
    # The workers have forgotten a retired node's faults, and will revise these alerts when they have judged it again.
    faults = [alert for alert in alerts if alert.resolution in (None, Resolution.RETIRED) and makes_unfit(alert)]
    told = {(alert.kind, subject) for alert in faults for subject in alert.subjects}
    closed = [alert for alert in alerts if alert.resolution == Resolution.BY_HAND]
    standing = [
        finding
        for finding in (seen.summary.standing or () if seen else ())
        if (finding.kind, finding.subject) not in told
    ]
    # The next window will tell whether these still stand.
    just_closed = [alert for alert in closed if not standing and (not seen or alert.time >= seen.summary.start)]
    reasons = [
        *(f"{alert.summary} (alert {alert.id})" for alert in faults),
        *(f"{name_of(finding.subject)} {finding.text}, and no repair has been seen" for finding in standing),
        *(f"{alert.summary}, and no repair has been seen" for alert in just_closed),
    ]
    doubts = list(problems)
    if not seen or seen.is_stale(time.time(), newest):
        doubts.append(
            f"it has not reported since {seen.summary.time:%Y-%m-%d %H:%M} UTC" if seen else "it has no readings"
        )
    elif silent := [alert.summary for alert in firing if alert.kind == Kind.NODE_SILENT]:
        doubts += silent
    elif unread := [str(gpu.index) for gpu in seen.summary.gpus if gpu.status]:
        doubts.append(f"GPU {', '.join(unread)} does not answer")
    return NodeFitness(
        cluster=cluster,
        node=node,
        fitness="unfit" if reasons else "unknown" if doubts else "fit",
        reasons=reasons or doubts,
        unchecked={kind: why for kind, why in seen.summary.blind.items() if kind in VITAL} if seen else {},
        gpus=seen.summary.gpus if seen else [],
        alerts=alerts,
        faults=faults + just_closed,
        standing=standing,
    )


def _without_repaired(store: Store, seen: ReceivedSummary) -> ReceivedSummary:
    """A repair ends its alert at once, while the node's last window still has the fault."""
    summary = seen.summary
    if not summary.standing:
        return seen
    query = "SELECT record FROM alerts WHERE cluster = $cluster AND state = 'resolved' AND time >= $since"
    rows = store.db.rows(query, cluster=summary.cluster, since=summary.time.timestamp())
    ended = [Alert.model_validate_json(row["record"]) for row in rows]
    repaired = [alert for alert in ended if shows_repair(alert) and alert.recorded == bool(summary.recording)]
    standing = [
        fault
        for fault in summary.standing
        if not any(
            alert.kind == fault.kind and fault.subject in alert.subjects and covers_repair(alert, fault)
            for alert in repaired
        )
    ]
    return seen._replace(summary=summary.model_copy(update={"standing": standing}))


def _ended_unrepaired(store: Store, cluster: str) -> list[Alert]:
    query = f"""SELECT record FROM alerts WHERE cluster = $cluster AND resolution IN ('by_hand', 'retired')
        AND json_exists(record, '$.evidence.{UNREPAIRED}')"""
    alerts = [Alert.model_validate_json(row["record"]) for row in store.db.rows(query, cluster=cluster)]
    return store.present.without_imports(cluster, alerts)


def _cluster_status(store: Store, cluster: str, *, can_tell: bool) -> ClusterStatus:
    present, now = store.present, time.time()
    alerts, nodes, newest = present.current_alerts_of(cluster), present.nodes_of(cluster), present.newest(cluster)
    silent = {received.summary.node for received in nodes if received.is_stale(now, newest)}
    silent |= {subject.node for alert in alerts if alert.kind == Kind.NODE_SILENT for subject in alert.subjects}
    told = {(alert.kind, subject) for alert in alerts for subject in alert.subjects}
    untold = [
        finding
        for seen in nodes
        for finding in seen.summary.standing or ()
        if (finding.kind, finding.subject) not in told
    ]
    severities = [*(alert.severity for alert in alerts), *(finding.severity for finding in untold)]
    worst = max(severities, key=lambda severity: severity.rank, default=None)
    is_known = can_tell and len(silent) < len(nodes)
    blind = {
        kind.value: [received.summary.node for received in nodes if kind in received.summary.blind] for kind in VITAL
    }
    return ClusterStatus(
        cluster=cluster,
        verdict=(worst.value if worst else "ok") if is_known or worst is Severity.CRITICAL else "unknown",
        nodes=len(nodes),
        gpus=sum(len(received.summary.gpus) for received in nodes),
        open_alerts=Counter("suppressed" if alert.suppressed else alert.severity.value for alert in alerts),
        gravest=alerts[:GRAVEST],
        acked_by=operations.acks(store.db, alerts[:GRAVEST]),
        out=sorted(operations.nodes_held(store.db, cluster), key=natural_sort_key),
        unrepaired=sorted({finding.subject.node for finding in untold}, key=natural_sort_key),
        silent=sorted(silent, key=natural_sort_key),
        blind={kind: sorted(names, key=natural_sort_key) for kind, names in blind.items() if names},
        silences=[silence for silence in operations.silences(store.db, now) if silence.cluster in (None, cluster)],
    )
