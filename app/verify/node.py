"""Verifies one node: runs the trial, closes its alerts if it passes, and records the verdict."""

from datetime import UTC, datetime

from gpuvigil.broker.operations import Operator
from gpuvigil.broker.publisher import Publisher
from gpuvigil.config import Settings
from gpuvigil.display import say
from gpuvigil.plugins import load_node_detectors
from gpuvigil.schemas.actions import VERIFY, ActionRecord, Outcome
from gpuvigil.schemas.answers import NodeFitness, UnderLoad
from gpuvigil.schemas.faults import is_hardware_fault
from gpuvigil.schemas.node_names import as_node_names
from gpuvigil.serve.client import Server
from gpuvigil.verify.trial import run_trial
from gpuvigil.verify.verdict import Verdict, judge, missing_repairs

_OUTCOME: dict[str, Outcome] = {"passed": "done", "failed": "failed", "inconclusive": "refused"}


def verify_node(settings: Settings, server: Server, who: Operator, node: NodeFitness, command: list[str]) -> Verdict:
    registry = load_node_detectors(settings)
    for missing in missing_repairs(node):
        say(f"It cannot pass as it stands: {missing}.")
    say(f"Loading {node.node}, and watching its telemetry.")
    sound = server.ask("nodes/sound", list[UnderLoad], "readings", cluster=node.cluster, node=node.node)
    trial = run_trial(settings, node.cluster, node.node, command)
    now = server.ask("nodes", list[NodeFitness], "nodes", node=as_node_names(node.node), cluster=node.cluster)
    node = next((fitness for fitness in now if fitness.node == node.node and fitness.cluster), node)
    verdict = judge(node, trial, sound, registry, settings.verify.min_loaded_s)
    # An alert that the node shares with others ends by itself.
    for alert in node.alerts if verdict.result == "passed" else ():
        is_own = {subject.node for subject in alert.subjects} == {node.node}
        if is_own and is_hardware_fault(alert):
            who.resolve(alert, verified=True)
            verdict.closed.append(alert.id)
    _record(settings, verdict, who)
    return verdict


def _record(settings: Settings, verdict: Verdict, who: Operator) -> None:
    record = ActionRecord(
        time=datetime.now(UTC),
        cluster=verdict.cluster,
        action=VERIFY,
        outcome=_OUTCOME[verdict.result],
        dry_run=False,
        reason=f"{verdict.result}: {'; '.join(verdict.reasons)}"[:10_000],
        node=verdict.node,
        alert_id="",
        revision=0,
        by=who.name,
    )
    publisher = Publisher(settings)
    publisher.send(settings.topics.actions, record.encode(), verdict.cluster)
    who.flush(publisher)
