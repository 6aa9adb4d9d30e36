from itertools import chain, islice

from gpuvigil.commands import options
from gpuvigil.commands.live import counted, exporters, this_node
from gpuvigil.commands.local_engine import LocalRun
from gpuvigil.commands.running import listen, new_monitor, stop_on_signal
from gpuvigil.config import load_settings
from gpuvigil.display import plural, say


def watch(
    more: options.More = None,
    dcgm: options.Dcgm = None,
    as_json: options.Json = False,
    count: options.Count = None,
    interval: options.Interval = None,
    cluster: options.Cluster = None,
    node: options.Node = None,
    address: options.Listen = None,
    config: options.Config = None,
) -> None:
    """Watch this machine's GPUs, or those of some dcgm-exporters, and print alerts. Needs no broker."""
    settings = load_settings(config, cluster=cluster, node=node, interval_s=interval, listen=address)
    urls = options.continued("--dcgm", dcgm, more)
    stop, monitor = stop_on_signal(), new_monitor("watch", settings)
    listen(monitor, settings)
    with exporters(urls, settings, stop) if urls else this_node(settings, stop) as source:
        records = islice(counted(source, monitor), count)
        if not (first := next(records, None)):
            return
        what = plural(len(urls), "exporter") if urls else f"{plural(len(first.gpus), 'GPU')} on {settings.node}"
        say(f"Watching {what}. Ctrl-C stops.")
        LocalRun(settings, ["dcgm" if urls else "nvml"], as_json=as_json).play(chain([first], records), live=True)
