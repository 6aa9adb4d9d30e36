import json
from typing import Annotated

from typer import Option

from gpuvigil.commands import options
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import say
from gpuvigil.running import prepare_topics


def topics(
    print_only: Annotated[
        bool, Option("--print", help="Create nothing: list the topics, ACLs and group ids. Needs no broker.")
    ] = False,
    as_json: options.Json = False,
    partitions: Annotated[
        int | None, Option(metavar="N", help="The most workers that can share the load. Default: 8.")
    ] = None,
    replicas: Annotated[int | None, Option(metavar="N", help="Default: 3, or as many as there are brokers.")] = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Create the topics, or list them for whoever runs Kafka."""
    settings = load_settings(
        config, brokers=brokers, topic_prefix=topic_prefix, partitions=partitions, replicas=replicas, create_topics=True
    )
    if print_only:
        print("\n".join(_as_json(settings) if as_json else _as_text(settings)))
    else:
        count = prepare_topics(settings, list(settings.topics.configs()))
        say(f"All topics exist. Telemetry has {count} partitions.")


def _as_json(settings: Settings) -> list[str]:
    topics = settings.topics
    lines: list[dict[str, object]] = [
        {"type": "topic", "name": name, "partitions": settings.partitions, "config": config}
        for name, config in topics.configs().items()
    ]
    lines += [{"type": "acl", **grant._asdict()} for grant in topics.grants()]
    return [json.dumps(line) for line in lines]


def _as_text(settings: Settings) -> list[str]:
    topics = settings.topics
    width = max(map(len, topics.configs()))
    return [
        f"Topics, with {settings.partitions} partitions each.",
        *(
            f"  {name:{width}}  {' '.join(f'{key}={value}' for key, value in config.items())}"
            for name, config in topics.configs().items()
        ),
        "",
        f"Group id of the workers: {topics.worker_group}. `alerts` joins no group.",
        "",
        "ACLs, by the command that needs them:",
        *(
            f"  {grant.command:14} {', '.join(grant.operations):12} {grant.resource_type} {grant.resource}"
            + " (prefixed)" * (grant.pattern == "prefixed")
            for grant in topics.grants()
        ),
    ]
