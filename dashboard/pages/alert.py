"""The picture behind an alert: its signal, what was expected of it, and what its peers did."""

from gpuvigil.dashboard.charts import SIGNALS, Grid, Role, Signal, Values, means_of
from gpuvigil.dashboard.pages.common import NotFoundError, View, in_brief
from gpuvigil.dashboard.rows import Row, place_name
from gpuvigil.dashboard.store import Store
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.metrics import GIB

LEAD_IN_S = 1800.0
PEER_NODES = 8
SUBJECTS_SHOWN = 64

_USUAL = ("power", "temperature")
# The signal that shows the fault comes first, and then what might explain it away.
_PICTURES: dict[str, tuple[str, ...]] = {
    Kind.OVERHEATING: ("temperature", "power", "clock"),
    Kind.COOLING_DEGRADED: ("temperature", "power"),
    Kind.SLOW_GPU: ("clock", "power"),
    Kind.POWER_UNSTABLE: ("swing", "power"),
    Kind.FAN_UNSTABLE: ("fan", "power"),
    Kind.MEMORY_ERRORS: ("errors", "temperature"),
    Kind.LINK_DEGRADED: ("lanes", "generation", "nvlinks", "utilization"),
    Kind.FAILURE_RISK: ("temperature", "errors"),
    Kind.OOM_RISK: ("memory", "utilization"),
    Kind.JOB_HUNG: ("power", "utilization"),
    Kind.STRAGGLER: ("utilization", "clock", "power"),
    Kind.THROUGHPUT_DROP: ("utilization", "power"),
    Kind.IDLE_ALLOCATED: ("utilization", "memory"),
    Kind.INPUT_BOUND: ("utilization", "power"),
    Kind.LOAD_IMBALANCE: ("utilization", "power"),
    Kind.ANOMALY: ("temperature", "clock", "power", "swing"),
}
# Levels from an alert's evidence that are worth a line: its name there, the line's label, and its scale.
_LEVELS: dict[str, tuple[tuple[str, str, Role, float], ...]] = {
    "temperature": (("limit_c", "Limit", "limit", 1), ("expected_c", "Expected at first", "expected", 1)),
    "clock": (("expected_clock_mhz", "Expected at first", "expected", 1),),
    "power": (("working_power_w", "When it worked", "expected", 1),),
    "memory": (("memory_total_bytes", "All memory", "limit", GIB),),
    "errors": (("usual_corrected_per_hour", "Usual", "expected", 1),),
}


def find_alert(store: Store, alert_id: str) -> Alert:
    for row in store.db.rows("SELECT record FROM alerts WHERE id = $id", id=alert_id):
        return Alert.model_validate_json(row["record"])
    raise NotFoundError("There is no alert with this id.")


def alert_page(view: View, alert: Alert) -> Row:
    onset, newest = alert.started_at.timestamp(), view.store.present.newest(alert.cluster)
    ended = alert.time.timestamp() if alert.state == "resolved" else max(newest, alert.time.timestamp())
    lead_in_s = max(LEAD_IN_S, (ended - onset) / 2)
    end = max(min(ended + lead_in_s / 2, newest), ended)
    grid = Grid(view.store, alert.cluster, end - view.span_s if view.span_s else onset - lead_in_s, end)
    marks = [{"time": onset, "label": "Onset"}] + [{"time": ended, "label": "Resolved"}] * (alert.state == "resolved")
    lead = _lead(alert)
    return in_brief(alert) | {
        **alert.model_dump(include={"cluster", "runbook", "evidence", "users", "merged_into"}),
        "subjects": [
            each.model_dump() for each in [lead, *(each for each in alert.subjects if each != lead)][:SUBJECTS_SHOWN]
        ],
        "more_subjects": len(alert.subjects[SUBJECTS_SHOWN:]),
        "jobs": sorted(set(map(workload_of, alert.jobs))),
        "charts": _pace(grid, alert, lead, marks) + _pictures(view.store, grid, alert, lead, marks),
    }


def _lead(alert: Alert) -> Subject:
    """The one that the summary tells of."""
    named = (each for each in alert.subjects if alert.summary.startswith(f"GPU {each.gpu} on {each.node} "))
    return next(named, None) or next(
        (each for each in alert.subjects if alert.summary.startswith(f"{each.node} ")), alert.subjects[0]
    )


def _pictures(store: Store, grid: Grid, alert: Alert, lead: Subject, marks: list[Row]) -> list[Row]:
    names = _PICTURES.get(alert.kind, _USUAL)
    own = grid.lines(means_of(names), "node = $node AND ($gpu IS NULL OR gpu = $gpu)", node=lead.node, gpu=lead.gpu)
    whose, nodes = _peer_nodes(store, alert, lead)
    peers = _spread_of_peers(grid, names, nodes, alert) if nodes else {}
    label = f"{lead.node}, all GPUs" if lead.gpu is None else f"GPU {lead.gpu}"
    return [
        chart
        for name in names
        for chart in grid.chart(
            SIGNALS[name],
            [
                (label, "subject", own[name]),
                *_references(name, own, alert, grid),
                (whose, "peers", peers.get(f"{name}.median", [])),
                ("10 %", "low", peers.get(f"{name}.low", [])),
                ("90 %", "high", peers.get(f"{name}.high", [])),
            ],
            marks,
        )
    ]


def _spread_of_peers(grid: Grid, names: tuple[str, ...], nodes: list[str], alert: Alert) -> dict[str, Values]:
    quantiles = {
        f"{name}.{part}": f"quantile_cont({SIGNALS[name].sql}, {share})"
        for name in names
        for part, share in (("low", 0.1), ("median", 0.5), ("high", 0.9))
    }
    # A parameter for each node, since a test against a list is made row by row, and far more slowly.
    named = {f"node{number}": node for number, node in enumerate(nodes)}
    where = f"node IN (${', $'.join(named)}) AND NOT list_contains($faulty, gpu || '/' || node)"
    faulty = [place_name(each.node, each.gpu) for each in alert.subjects if each.node in nodes]
    return grid.lines(quantiles, where, faulty=faulty or [""], **named)


def _references(name: str, own: dict[str, Values], alert: Alert, grid: Grid) -> list[tuple[str, Role, Values]]:
    """A GPU that was always sick matches its own past, so then the level in the evidence is what was expected."""
    lines: dict[Role, tuple[str, Role, Values]] = {}
    for key, label, role, scale in _LEVELS.get(name, ()):
        if isinstance(level := alert.evidence.get(key), int | float):
            # What was expected is for the load at the time, and says nothing of what came before.
            since = alert.started_at.timestamp() - grid.step_s if role == "expected" else 0
            lines[role] = label, role, [round(level / scale, 1) if time > since else None for time in grid.times]
    learned = own.get(f"{name}.expected", [])
    if any(learned) and ("expected" not in lines or alert.evidence.get("compared_with", "own_past") == "own_past"):
        lines["expected"] = "Expected", "expected", learned
    return [*lines.values()]


def _peer_nodes(store: Store, alert: Alert, lead: Subject) -> tuple[str, list[str]]:
    """Its neighbours, if some are sound. Otherwise nodes of the same job, or else of the same model."""
    summaries = {seen.summary.node: seen.summary for seen in store.present.nodes_of(alert.cluster)}
    home = summaries.get(lead.node)
    faulty = {(each.node, each.gpu) for each in alert.subjects}
    has_sound_neighbours = not home or any((lead.node, gpu.index) not in faulty for gpu in home.gpus)
    if lead.gpu is not None and has_sound_neighbours and alert.evidence.get("compared_with") != "other_nodes":
        return "Other GPUs of its node", [lead.node]
    models, jobs = {gpu.model for gpu in home.gpus} if home else set(), set(map(workload_of, alert.jobs))
    alike = sorted(summaries.keys() - {node for node, _ in faulty})
    alike = [node for node in alike if any(gpu.model in models for gpu in summaries[node].gpus)]
    ranks = [
        node
        for node in alike
        if any(workload_of(job) in jobs for gpu in summaries[node].gpus for job in gpu.jobs or ())
    ]
    return ("Other nodes of its job", ranks[:PEER_NODES]) if ranks else ("Nodes of the same model", alike[:PEER_NODES])


def _pace(grid: Grid, alert: Alert, lead: Subject, marks: list[Row]) -> list[Row]:
    if not (alert.jobs and isinstance(usual_s := alert.evidence.get("usual_step_s"), int | float)):
        return []
    steps = grid.lines({"step": "avg(step_s)"}, "node = $node", "steps", node=lead.node)["step"]
    lines: list[tuple[str, Role, Values]] = [
        ("The job", "subject", steps),
        ("Usual", "expected", [usual_s] * len(steps)),
    ]
    return grid.chart(Signal("Step time", "s", ""), lines, marks)
