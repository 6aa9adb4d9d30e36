from itertools import chain, islice

from gpuvigil.commands import options
from gpuvigil.commands.live import counted, this_node
from gpuvigil.commands.local_engine import LocalRun
from gpuvigil.commands.running import listen, new_monitor, stop_on_signal
from gpuvigil.config import load_settings
from gpuvigil.display import plural, say


def watch(
    as_json: options.Json = False,
    count: options.Count = None,
    interval: options.Interval = None,
    cluster: options.Cluster = None,
    node: options.Node = None,
    address: options.Listen = None,
    config: options.Config = None,
) -> None:
    """Watch this machine's GPUs and print alerts. Needs no broker."""
    settings = load_settings(config, cluster=cluster, node=node, interval_s=interval, listen=address)
    monitor = new_monitor("watch", settings)
    listen(monitor, settings)
    with this_node(settings, stop_on_signal()) as source:
        first = next(source)
        say(f"Watching {plural(len(first.gpus), 'GPU')} on {settings.node}. Ctrl-C stops.")
        LocalRun(settings, as_json=as_json).play(islice(counted(chain([first], source), monitor), count), live=True)
