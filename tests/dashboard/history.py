"""Histories that are written by hand."""

import time

import requests

from gpuvigil.analysis.report import report
from gpuvigil.history.database import Database
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.history.store import Store
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.summaries import Summary
from tests.dashboard.conftest import serving
from tests.support.scenes import START

T0 = START.timestamp()


def window(start, gpus, node="n1", seconds=1800, machine=None, **fields):
    """Each GPU is its model, jobs, utilisation, watts, and the kind of any finding. `machine` gives them UUIDs."""
    fields = {"cluster": "default", "jobs": [{"id": "a", "user": "vision"}, {"id": "b", "user": "speech"}]} | fields
    finding = {"since": START, "severity": "info", "action": "check_job", "text": ""}
    summary = Summary(
        origin={"partition": 0, "offset": 0, "sequence": 0},
        node=node,
        start=utc(start),
        time=utc(start + seconds),
        seconds=seconds,
        samples=3,
        gpus=[
            {"index": index, "model": gpu[0], "jobs": gpu[1], "uuid": machine and f"GPU-{machine}-{index}"}
            for index, gpu in enumerate(gpus)
        ],
        features={"utilization_pct.mean": [gpu[2] for gpu in gpus], "power_w.mean": [gpu[3] for gpu in gpus]},
        findings=[
            finding | {"kind": gpu[4], "subject": {"node": node, "gpu": index}}
            for index, gpu in enumerate(gpus)
            if gpu[4:]
        ],
        **fields,
    )
    return ReceivedSummary(summary, time.time())


def opened(path=None, **settings):
    return Store(Database.open(path), DashboardSettings(**settings))


def figures(store, start, end, which="value"):
    store.roll_up()
    return {(each.section, each.name, each.measure): getattr(each, which) for each in report(store, None, start, end)}


def get(store, path, **query):
    with serving(store) as url:
        return requests.get(url + path, query, timeout=60).json()


def page(store, name, **query):
    return get(store, f"/page/{name}", **query)
