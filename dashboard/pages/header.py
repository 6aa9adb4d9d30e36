"""What every page shows above its own content: the clusters, and whether anything can be seen at all."""

import time

from gpuvigil.dashboard.pages.common import View
from gpuvigil.history.present import Outage
from gpuvigil.history.rows import Row


def header(view: View) -> Row:
    store, present, now = view.store, view.store.present, time.time()
    nodes, newest = present.nodes_of(view.cluster), present.newest(view.cluster)
    is_recording = bool(nodes) and all(seen.summary.recording for seen in nodes)
    outage = present.outage(expects_heartbeat=bool(nodes) and not is_recording)
    if not outage and nodes and all(seen.is_stale(now, newest) for seen in nodes):
        outage = Outage(newest, "this recording has ended" if is_recording else "no node reports")
    names = sorted({*store.clusters(), view.cluster})
    return {
        "cluster": view.cluster,
        "clusters": [{"name": name, "alerts": len(present.current_alerts_of(name))} for name in names],
        "currency": store.settings.currency,
        "newest": newest if nodes else None,
        "is_recording": is_recording,
        "blind": outage and outage._asdict(),
    }
