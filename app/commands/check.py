from collections.abc import Iterator, Sequence
from typing import Annotated

from typer import Argument, Exit, Option

from gpuvigil.commands import options
from gpuvigil.config import Settings, load_settings
from gpuvigil.on_call import show
from gpuvigil.schemas.answers import NodeFitness
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.serve.client import Server

UNFIT, UNKNOWN, NO_GPUS, STARTING = 1, 3, 4, 5


def check(
    nodes: Annotated[
        str | None, Argument(metavar="NODES", help="A pattern or a Slurm host list. Default: read this machine.")
    ] = None,
    repaired: Annotated[
        bool, Option("--repaired", help="Vouch that the faults in this machine's kernel log so far are over.")
    ] = False,
    detailed: Annotated[
        bool, Option("--detailed-status", help="Exit 4 if this machine has no GPUs, and 5 while it is still starting.")
    ] = False,
    needs_gpus: Annotated[bool, Option("--needs-gpus", help="Never exit 4: this machine should have GPUs.")] = False,
    cluster: options.OnlyCluster = None,
    as_json: options.Json = False,
    url: options.Url = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Say whether nodes are fit for work. It exits 0 if all are, 1 if any is not, and 3 if that is not known."""
    flags: dict[str, object] = {"topic_prefix": topic_prefix, "url": url, "cluster": cluster}
    status = None
    if nodes:
        if repaired:
            raise InputError("--repaired is for this machine. For another, see `gpuvigil resolve --repaired`.")
        answers = _ask(load_settings(config, **flags), nodes, cluster)
    else:
        from gpuvigil.verify.broken_config import usable_config
        from gpuvigil.verify.this_machine import check_this_machine

        checked = check_this_machine(*usable_config(config, flags), vouches=repaired)
        answers = [checked.node]
        if detailed:
            status = NO_GPUS if checked.needs_no_gpus and not needs_gpus else STARTING if checked.is_starting else None
    show(answers, _lines(answers), as_json=as_json)
    found = {fitness.fitness for fitness in answers}
    raise Exit(status or (UNFIT if "unfit" in found else UNKNOWN if "unknown" in found else 0))


def _ask(settings: Settings, nodes: str, cluster: str | None) -> list[NodeFitness]:
    reason = "no node with such a name has reported"
    try:
        if answers := Server(settings).ask("nodes", list[NodeFitness], "nodes", node=nodes, cluster=cluster):
            return answers
    except InputError:
        raise
    except GpuvigilError as error:
        reason = str(error)
    return [NodeFitness(cluster=settings.cluster, node=nodes, fitness="unknown", reasons=[reason])]


def _lines(answers: Sequence[NodeFitness]) -> Iterator[str]:
    for fitness in answers:
        line = f"{fitness.node}: {fitness.fitness}"
        if fitness.reasons:
            line += f": {'; '.join(fitness.reasons)}"
        elif fitness.unchecked:
            line += f", but not checked for {', '.join(f'{kind} ({why})' for kind, why in fitness.unchecked.items())}"
        yield line
