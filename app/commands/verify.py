from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer
from pydantic import BaseModel

from gpuvigil.broker.operations import Operator
from gpuvigil.broker.publisher import Publisher
from gpuvigil.commands import options
from gpuvigil.commands.on_call import operator, show
from gpuvigil.commands.running import prepare_topics
from gpuvigil.commands.server import Server
from gpuvigil.commands.trial import Trial, run_trial
from gpuvigil.config import Settings, load_settings
from gpuvigil.dashboard.answers import NodeFitness, UnderLoad
from gpuvigil.display import say
from gpuvigil.schemas.actions import VERIFY, ActionRecord, Outcome
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.node_names import as_node_names

Result = Literal["passed", "failed", "inconclusive"]

_STATUS: dict[Result, int] = {"passed": 0, "failed": 1, "inconclusive": 3}
_OUTCOME: dict[Result, Outcome] = {"passed": "done", "failed": "failed", "inconclusive": "refused"}


class Verdict(BaseModel):
    cluster: str
    node: str
    result: Result
    reasons: list[str]
    gpus: list[UnderLoad] = []
    closed: list[str] = []  # alert ids


def verify(
    nodes: Annotated[str, typer.Argument(metavar="NODES", help="A pattern or a Slurm host list, done one by one.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The load, with {node}. Default: the config's.")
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
    who, server = operator(settings, by, "it has passed verify"), Server(settings)
    found = server.ask("nodes", list[NodeFitness], "nodes", node=nodes, cluster=cluster)
    if unknown := [each.node for each in found if not each.cluster] or [nodes] * (not found):
        raise InputError(f"No node {unknown[0]} has reported. `verify` needs its collector to run.")
    prepare_topics(settings, [settings.topics.actions, settings.topics.telemetry])
    results = set()
    for node in found:
        say(f"Loading {node.node}, and watching its telemetry.")
        sound = server.ask("nodes/sound", list[UnderLoad], "readings", cluster=node.cluster, node=node.node)
        verdict = _judge(settings, node, run_trial(settings, node.cluster, node.node, command), sound)
        _record(settings, verdict, who, server)
        closed = [f"Closed: {', '.join(verdict.closed)}"] * bool(verdict.closed)
        show(
            [verdict],
            [f"{node.node}: {verdict.result}", *(f"  {each}" for each in verdict.reasons), *closed],
            as_json=as_json,
        )
        results.add(verdict.result)
    raise typer.Exit(_STATUS["failed"] if "failed" in results else max(_STATUS[each] for each in results))


def _judge(settings: Settings, node: NodeFitness, trial: Trial, sound: Sequence[UnderLoad]) -> Verdict:
    from gpuvigil.plugins import load_detectors
    from gpuvigil.verification import faults_in, shortfalls, under_load

    def verdict(result: Result, reasons: list[str], gpus: Sequence[UnderLoad] = ()) -> Verdict:
        return Verdict(cluster=node.cluster, node=node.node, result=result, reasons=reasons, gpus=list(gpus))

    failures = [*trial.failures, *faults_in(trial.records, load_detectors(settings))]
    if not (samples := [each for each in trial.records if each.gpus]):
        return verdict("failed", failures) if failures else verdict("inconclusive", ["no readings came from it"])
    if (count := len(samples[-1].gpus)) < len(node.gpus):
        failures.append(f"it has {count} GPUs, and had {len(node.gpus)}")
    measured, least_s = [under_load(samples, gpu) for gpu in samples[-1].gpus], settings.verify.min_loaded_s
    loaded = [own for own, seconds in measured if seconds >= least_s]
    failures += [reason for own in loaded for reason in shortfalls(own, loaded, sound)]
    trouble = [trial.trouble] if trial.trouble else []
    # A program that never loaded a GPU has failed for reasons of its own, as when ssh is refused.
    if failures or (trouble and loaded):
        return verdict("failed", failures + trouble, loaded)
    if short := [str(own.gpu) for own, seconds in measured if seconds < least_s]:
        seconds = min(seconds for _, seconds in measured)
        trouble.append(f"GPU {', '.join(short)} had too little load: as little as {seconds:.0f} s of {least_s:g}")
    if trouble:
        return verdict("inconclusive", trouble, loaded)
    with_past = sum(any((each.gpu, each.model) == (own.gpu, own.model) for each in sound) for own in loaded)
    return verdict(
        "passed", [f"{len(loaded)} GPUs held their load; {with_past} had a sound past to compare with"], loaded
    )


def _record(settings: Settings, verdict: Verdict, who: Operator, server: Server) -> None:
    """A pass closes the node's own faults. An alert that it shares with other nodes ends by itself."""
    if verdict.result == "passed":
        name = as_node_names(verdict.node)
        for node in server.ask("nodes", list[NodeFitness], "nodes", node=name, cluster=verdict.cluster):
            for alert in node.alerts:
                is_own = {subject.node for subject in alert.subjects} == {verdict.node}
                if is_own and alert.category == "hardware" and alert.kind != Kind.FAILURE_RISK:
                    who.resolve(alert, verified=True)
                    verdict.closed.append(alert.id)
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
