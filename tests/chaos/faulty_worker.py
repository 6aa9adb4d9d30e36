"""`gpuvigil process`, made to fail at a point that chance would rarely hit: `faulty_worker.py FAULT`."""

import asyncio
import os
import re
import signal
import sys

from gpuvigil import cli
from gpuvigil.streams import faust_app, stages, worker


def die_before_the_commit(*, with_manifest):
    whole = worker.checkpoint_records

    async def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def records(name, checkpoint):
        faust_app.App.commit_offsets = die
        return list(whole(name, checkpoint))[: None if with_manifest else -1]

    worker.checkpoint_records = records


async def fetch_nothing(*_, **__):
    await asyncio.sleep(0.1)
    return {}


def pause_before_asking_for_offsets():
    ask = faust_app._BundlingConsumer.earliest_offsets

    async def pause(*arguments):
        faust_app._BundlingConsumer.earliest_offsets = ask
        print("Pausing", file=sys.stderr, flush=True)
        await asyncio.sleep(3)
        return await ask(*arguments)

    faust_app._BundlingConsumer.earliest_offsets = pause


match sys.argv.pop(1):
    case "mid-checkpoint":
        die_before_the_commit(with_manifest=False)
    case "before-commit":
        die_before_the_commit(with_manifest=True)
    case "slow-start":
        pause_before_asking_for_offsets()
    case "hang":
        # No other thread gets a turn during a match.
        stages.TelemetryToSummaries.read = lambda *_: re.match(r"(a+)+$", "a" * 99 + "b")
    case "deaf":
        faust_app._BundlingConsumer._getmany = fetch_nothing
sys.argv.append("process")
cli.main()
