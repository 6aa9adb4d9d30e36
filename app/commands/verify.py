from typing import Annotated

import typer

from gpuvigil.commands import options
from gpuvigil.config import VerifySettings, load_settings
from gpuvigil.flags import as_input_error
from gpuvigil.on_call import operator, show
from gpuvigil.running import prepare_topics
from gpuvigil.schemas.answers import NodeFitness
from gpuvigil.schemas.errors import InputError
from gpuvigil.serve.client import Server

_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}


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
    from gpuvigil.verify.node import verify_node

    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix, url=url)
    if not (command := command or settings.verify.command):
        raise InputError("Name the load after --, as in: gpuvigil verify gpu01 -- ssh {node} dcgmi diag -r 3 -j")
    if passes_if is not None:
        with as_input_error():
            own = VerifySettings.model_validate(dict(settings.verify) | {"passes_if": passes_if})
        settings = settings.model_copy(update={"verify": own})
    who, server = operator(settings, by, "it has passed verify"), Server(settings)
    found = server.ask("nodes", list[NodeFitness], "nodes", node=nodes, cluster=cluster)
    if unknown := [fitness.node for fitness in found if not fitness.cluster] or [nodes] * (not found):
        raise InputError(f"No node {unknown[0]} has reported. `verify` needs its collector to run.")
    prepare_topics(settings, [settings.topics.actions, settings.topics.telemetry])
    results = set()
    for node in found:
        verdict = verify_node(settings, server, who, node, command)
        closed = [f"Closed: {', '.join(verdict.closed)}"] * bool(verdict.closed)
        show(
            [verdict],
            [f"{node.node}: {verdict.result}", *(f"  {reason}" for reason in verdict.reasons), *closed],
            as_json=as_json,
        )
        results.add(verdict.result)
    raise typer.Exit(_STATUS["failed"] if "failed" in results else max(_STATUS[result] for result in results))
