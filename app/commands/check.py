import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, get_args

import typer

from gpuvigil.collectors.live import LiveNode
from gpuvigil.collectors.settings import SourceName
from gpuvigil.commands import options
from gpuvigil.commands.on_call import show
from gpuvigil.commands.server import Server
from gpuvigil.config import Settings, load_settings
from gpuvigil.dashboard.answers import Fitness, NodeFitness
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.kinds import VITAL
from gpuvigil.schemas.telemetry import Telemetry

UNFIT, UNKNOWN = 1, 3
_SOURCES_OFF = [name for name in get_args(SourceName) if name not in ("kernel_log", "ports")]


def check(
    nodes: Annotated[
        str | None, typer.Argument(metavar="NODES", help="A pattern or a Slurm host list. Default: read this machine.")
    ] = None,
    cluster: options.OnlyCluster = None,
    as_json: options.Json = False,
    url: options.Url = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Say whether nodes are fit for work. It exits 0 if all are, 1 if any is not, and 3 if that is not known."""
    settings = load_settings(config, topic_prefix=topic_prefix, url=url, cluster=cluster)
    try:
        answers = _ask(settings, nodes, cluster) if nodes else [_this_machine(settings)]
    except InputError:
        raise
    except GpuvigilError as error:
        answers = [
            NodeFitness(cluster=settings.cluster, node=nodes or settings.node, fitness="unknown", reasons=[str(error)])
        ]
    show(answers, _lines(answers), as_json=as_json)
    found = {each.fitness for each in answers}
    raise typer.Exit(UNFIT if "unfit" in found else UNKNOWN if "unknown" in found else 0)


def _ask(settings: Settings, nodes: str, cluster: str | None) -> list[NodeFitness]:
    if answers := Server(settings).ask("nodes", list[NodeFitness], "nodes", node=nodes, cluster=cluster):
        return answers
    raise GpuvigilError("no node with such a name has reported")


def _this_machine(settings: Settings) -> NodeFitness:
    logging.getLogger("gpuvigil.collectors").setLevel(logging.ERROR)
    with closing(LiveNode(settings.model_copy(update={"sources_off": [*settings.sources_off, *_SOURCES_OFF]}))) as node:
        record = node.first_record(node.nvml.read_first())
    return _judge(record, settings)


def _judge(record: Telemetry, settings: Settings) -> NodeFitness:
    from gpuvigil.coverage import Coverage
    from gpuvigil.plugins import load_detectors
    from gpuvigil.verification import faults_in, unknowns_in

    # A node with no ports at all has none up.
    record = record.model_copy(update={"ports": record.ports or []}) if settings.reads("ports") else record
    registry = load_detectors(settings)
    faults, doubts = faults_in([record], registry), unknowns_in(record, registry)
    fitness: Fitness = "unfit" if faults else "unknown" if doubts else "fit"
    coverage = Coverage(registry, ["nvml"])
    coverage.note(record)
    return NodeFitness(
        cluster=record.cluster,
        node=record.node,
        fitness=fitness,
        reasons=faults or doubts,
        unchecked={kind: why for kind, why in coverage.lacking().items() if kind in VITAL},
        gpus=record.gpus,
    )


def _lines(answers: Sequence[NodeFitness]) -> Iterator[str]:
    for each in answers:
        line = f"{each.node}: {each.fitness}"
        if each.reasons:
            line += f": {'; '.join(each.reasons)}"
        elif each.unchecked:
            line += f", but not checked for {', '.join(f'{kind} ({why})' for kind, why in each.unchecked.items())}"
        yield line
