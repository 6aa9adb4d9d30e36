from contextlib import ExitStack
from typing import Annotated

from typer import Option

from gpuvigil.broker.embedded import embedded_broker
from gpuvigil.broker.topics import Topics
from gpuvigil.commands import options
from gpuvigil.config import Settings, load_settings
from gpuvigil.running import stop_on_signal

GPUS, MAX_GPUS = 48, 2000


def demo(
    seconds: Annotated[int | None, Option(min=1, metavar="N", help="How long to run. Default: about 60.")] = None,
    gpus: Annotated[int, Option(min=GPUS, max=MAX_GPUS, metavar="N", help="The size of the fleet.")] = GPUS,
    as_json: options.Json = False,
    port: options.Port = None,
    brokers: Annotated[str | None, Option(metavar="HOST:PORT", help="Use this Kafka, not the embedded one.")] = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Run a simulated fleet through the whole pipeline. Needs no GPU and no broker."""
    stop = stop_on_signal()

    from gpuvigil.demo import run_demo

    with ExitStack() as stack:
        if brokers:
            # A separate topic prefix, so that subscribers to real alerts get no simulated ones.
            settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix or "gpu-demo")
        else:
            # Built without the environment, whose TLS and SASL settings are for another broker.
            settings = Settings.model_construct(brokers=stack.enter_context(embedded_broker(Topics("gpu"))))
        run_demo(settings, gpus, seconds, port, stop, as_json=as_json, embedded=not brokers)
