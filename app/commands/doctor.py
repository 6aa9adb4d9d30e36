import json
import logging

import typer

from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.schemas.text import printable


def doctor(
    more: options.More = None,
    dcgm: options.Dcgm = None,
    as_json: options.Json = False,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Say what this node can read, which detectors are blind here, which faults stand, and whether Kafka answers."""
    from gpuvigil.doctor import INTERVAL_S, run_checks

    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix, interval_s=INTERVAL_S)
    urls = options.continued("--dcgm", dcgm, more)
    # The checks print the sources' problems, so their warnings would be repeats.
    logging.getLogger("gpuvigil.collectors").setLevel(logging.ERROR)
    has_failed = False
    for check in run_checks(settings, urls):
        line = f"{check.status:<8} {check.check:<11} {check.detail}"
        print(json.dumps(check._asdict()) if as_json else printable(line), flush=True)
        has_failed |= check.status == "failed"
    raise typer.Exit(int(has_failed))
