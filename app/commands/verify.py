from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from gpuvigil.broker.operations import Operator
from gpuvigil.broker.publisher import Publisher
from gpuvigil.commands import options
from gpuvigil.commands.on_call import as_input_error, operator, show
from gpuvigil.commands.running import prepare_topics
from gpuvigil.commands.server import Server
from gpuvigil.config import Settings, VerifySettings, load_settings
from gpuvigil.dashboard.answers import NodeFitness, UnderLoad
from gpuvigil.display import say
from gpuvigil.schemas.actions import VERIFY, ActionRecord, Outcome
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.node_names import as_node_names

if TYPE_CHECKING:
    from gpuvigil.verify.verdict import Verdict

_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}
_OUTCOME: dict[str, Outcome] = {"passed": "done", "failed": "failed", "inconclusive": "refused"}


def verify(
    nodes: Annotated[str, typer.Argument(metavar="NODES", help="A pattern or a Slurm host list, done one by one.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The load, with {node}. Default: the config's.")
    ] = None,
    passes_if: Annotated[
        str | None, typer.Option(metavar="REGEX", help="What a load of your own prints when it has found no fault.")
    ] = None,
    cluster: options.OnlyCluster = None,
    by: options.By = None,
    as_json: options.Json = False,
    url: options.Url = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Prove a repair under load. It exits 0 if all passed, 1 if any failed, and 3 if it could not tell."""
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix, url=url)
    if not (command := command or settings.verify.command):
        raise InputError("Name the load after --, as in: gpuvigil verify gpu01 -- ssh {node} dcgmi diag -r 3 -j")
    if passes_if is not None:
        with as_input_error():
            own = VerifySettings.model_validate(dict(settings.verify) | {"passes_if": passes_if})
        settings = settings.model_copy(update={"verify": own})
    who, server = operator(settings, by, "it has passed verify"), Server(settings)
    found = server.ask("nodes", list[NodeFitness], "nodes", node=nodes, cluster=cluster)
    if unknown := [each.node for each in found if not each.cluster] or [nodes] * (not found):
        raise InputError(f"No node {unknown[0]} has reported. `verify` needs its collector to run.")
    prepare_topics(settings, [settings.topics.actions, settings.topics.telemetry])
    results = set()
    for node in found:
        verdict = _verify_node(settings, server, who, node, command)
        closed = [f"Closed: {', '.join(verdict.closed)}"] * bool(verdict.closed)
        show(
            [verdict],
            [f"{node.node}: {verdict.result}", *(f"  {each}" for each in verdict.reasons), *closed],
            as_json=as_json,
        )
        results.add(verdict.result)
    raise typer.Exit(_STATUS["failed"] if "failed" in results else max(_STATUS[each] for each in results))


def _verify_node(settings: Settings, server: Server, who: Operator, node: NodeFitness, command: list[str]) -> "Verdict":
    from gpuvigil.plugins import load_detectors
    from gpuvigil.verify.trial import run_trial
    from gpuvigil.verify.verdict import judge, missing_repairs

    registry = load_detectors(settings)
    for missing in missing_repairs(node):
        say(f"It cannot pass as it stands: {missing}.")
    say(f"Loading {node.node}, and watching its telemetry.")
    sound = server.ask("nodes/sound", list[UnderLoad], "readings", cluster=node.cluster, node=node.node)
    trial = run_trial(settings, node.cluster, node.node, command)
    now = server.ask("nodes", list[NodeFitness], "nodes", node=as_node_names(node.node), cluster=node.cluster)
    node = next((each for each in now if each.node == node.node and each.cluster), node)
    verdict = judge(node, trial, sound, registry, settings.verify.min_loaded_s)
    # An alert that the node shares with others ends by itself.
    for alert in node.alerts if verdict.result == "passed" else ():
        is_own = {subject.node for subject in alert.subjects} == {node.node}
        if is_own and alert.category == "hardware" and alert.kind != Kind.FAILURE_RISK:
            who.resolve(alert, verified=True)
            verdict.closed.append(alert.id)
    _record(settings, verdict, who)
    return verdict


def _record(settings: Settings, verdict: "Verdict", who: Operator) -> None:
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
