from contextlib import closing
from itertools import chain, islice

from gpuvigil.collectors.nvml.source import nvml_records
from gpuvigil.commands import options
from gpuvigil.commands.local_engine import run_engine
from gpuvigil.commands.running import HealthFile, stop_on_signal, until
from gpuvigil.config import load_settings
from gpuvigil.display import plural, say


def watch(
    as_json: options.Json = False,
    count: options.Count = None,
    interval: options.Interval = None,
    cluster: options.Cluster = None,
    node: options.Node = None,
    config: options.Config = None,
) -> None:
    """Watch this machine's GPUs and print alerts. Needs no broker."""
    settings = load_settings(config, cluster=cluster, node=node, interval_s=interval)
    stop = stop_on_signal()
    with closing(nvml_records(settings.cluster, settings.node, settings.labels, settings.interval_s)) as source:
        first = next(source)
        say(f"Watching {plural(len(first.gpus), 'GPU')} on {settings.node}. Ctrl-C stops.")
        records = HealthFile(settings.health_file).watching(until(stop, islice(chain([first], source), count)))
        run_engine(records, settings, as_json=as_json, live=True)
