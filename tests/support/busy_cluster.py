"""A cluster that uses every part of the engine's state at the moment of the checkpoints in `tests/stored/`.

Those checkpoints hold the first part of this very log, so it must never change.
"""

from datetime import timedelta
from functools import cache
from itertools import count, takewhile

from gpuvigil.schemas.surroundings import Host, Job, Port, Process, Steps
from gpuvigil.schemas.telemetry import Event, Resolve
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.schemas.units import GIB, MIB
from tests.support.scenes import FOREVER, HOUR, LOCKED, MINUTE, at, between, heated, merged, scene, seconds_in

BEGIN = 30 * HOUR  # of all nodes but the one whose trends need a day
CUT = BEGIN + 70 * MINUTE + 10
END = CUT + 80 * MINUTE


def _node(name, script=lambda t, gpu: {}, extra=lambda t: {}, *, job=None, begin=BEGIN, end=END, step=10, **options):
    """The times that `script` and `extra` get count from the cut."""

    def with_job(t, gpu):
        changes = script(t - CUT, gpu)
        return changes if changes is None else {"jobs": [job or f"on-{name}"], "model": f"H100 {job or name}"} | changes

    about = {"labels": {"rack": name}, "jobs": [Job(id=job or f"on-{name}", user="vision")], "booted_at": at(-HOUR)}
    for record in scene(end - begin, with_job, node=name, start=begin, step=step, **about, **options):
        yield record.model_copy(update=extra(seconds_in(record) - CUT))


def _ageing(t, gpu):
    hours = (t + CUT) / HOUR
    return {"ecc_corrected_total": round(30 * 2 ** (hours / 12)), "remapped_rows_uncorrected_total": 2} if gpu else {}


def _xids(t):
    codes = {-3000: [48, 63], -600: [48, 145], 600: [48]}.get(t, [])
    events = [Event(type="xid", gpu=0, code=code, fatal=False if code == 145 else None) for code in codes]
    return {"events": events + [Event(type="sxid", code=12028, pci="0000:c1:00")] * (t == -900)}


def _port(t):
    flaps, errors = min(max(int(t + 1500) // 300, 0), 4), min(max(int(t + 600), 0), 50)
    port = Port(name="mlx5_0/1", up=True, rate_gbps=400, link_downed_total=flaps, symbol_errors_total=errors)
    return {"ports": [port], "host": Host(cpu_pct=20), "processes": [Process(gpu=0, pid=7)]}


def _gone(t, gpu):
    frozen, vanished = {"frozen": True, "power_w": 600.5}, {"frozen": True, "memory_used_bytes": None}
    spans = [(-400, -20, frozen), (-300, 900, None), (-200, 600, {"status": "stalled"}), (-100, 1200, vanished)]
    if gpu == 0 and -2000 <= t < -1950:
        return frozen
    start, end, changes = spans[gpu]
    return changes if start <= t < end else {}


def _steps(job, slows_at):
    def extra(t):
        step_s = 1.5 if slows_at <= t < 900 and not -70 <= t < 0 else 1.0
        return {"steps": [Steps(job=job, rank=0, gpus=[0], count=8, step_s=step_s, collective_s=step_s - 0.8)]}

    return extra


def _driver(upgraded_at):
    return lambda t: {"driver_version": "590" if t >= upgraded_at else "580"}


def _with_a_break(start, gpus, changes):
    """A fault that has been out of sight for a minute at the cut."""
    return lambda t, gpu: changes if start <= t < 900 and not -100 <= t < 0 and gpu in gpus else {}


def _leak(t, gpu):
    return {"memory_used_bytes": 40 * GIB + int(t + 1500) * 16 * MIB} if gpu == 0 and -1500 <= t < 900 else {}


def _records():
    spinning = {"power_w": 120, "temperature_c": 31, "memory_utilization_pct": 0}
    return merged(
        _node("ageing", _ageing, begin=0, step=600, gpus=2),
        _node("xids", between(-500, 300, [1], {"recovery_action": 4}), _xids, gpus=2),
        _node("port", extra=_port, gpus=1),
        _node("gone", _gone),
        _node("removed", between(-2000, FOREVER, [1], None), gpus=2),
        _node("accepted", between(-2400, FOREVER, [1], LOCKED), gpus=2),
        _node("warms-later", between(0, 1200, [0], heated(600, 1.3)), gpus=2),
        _node("leaks", _leak, gpus=1),
        _node("odd", _with_a_break(-1200, [2], heated(400))),
        _node("uneven", between(-1800, 1200, [1], heated(115) | {"utilization_pct": 0}), gpus=2),
        _node("silent", end=CUT - 600, gpus=1),
        _node("new", begin=CUT - 10, gpus=1),
        _node("slower-steps", extra=_steps("on-slower-steps", -900), gpus=1),
        _node("fails", between(-900, 600, [0], {"status": "lost"}), job="hangs", gpus=1),
        _node("waits", between(-900, 600, [0], spinning), job="hangs", gpus=1),
        _node("team-0", _with_a_break(-FOREVER, [0], {"temperature_c": 84}), _driver(-1000), job="team", gpus=1),
        _node("team-1", extra=_driver(600), job="team", gpus=1),
        _node("team-2", extra=_driver(900), job="team", gpus=1),
    )


@cache
def _entries(live):
    if not live:
        return [(entry, None) for entry in as_recording(_records(), "stored")]
    # One node's clock runs an hour ahead of the broker's.
    ahead = {"port": timedelta(hours=1)}
    times = ((record, record.time + ahead.get(record.node, timedelta())) for record in _records())
    return [(each.model_copy(update={"time": time, "sent_at": time}), each.time.timestamp()) for each, time in times]


def before_and_after(*, live):
    """The log on each side of the cut, as entries and the broker's times for them."""
    entries = _entries(live)
    is_past = (at(CUT).timestamp() <= (appended_at or entry.time.timestamp()) for entry, appended_at in entries)
    cut = list(is_past).index(True) + 7
    return entries[:cut], entries[cut:]


def run(entries, node_stage, fleet_stage, first_offset=0):
    """Returns the alerts and the next offset. Ten minutes before the cut, an operator closes two alerts."""
    offsets, closed_at = count(first_offset), at(CUT - 600)

    def process(part):
        return fleet_stage.process(node_stage.process([(next(offsets), *each) for each in part]))

    early = list(takewhile(lambda each: (each[1] or each[0].time.timestamp()) < closed_at.timestamp(), entries))
    alerts = process(early)
    if early:
        latest, appended_at = {alert.subjects[0].node: alert for alert in alerts}, entries[len(early)][1]
        alerts += process(
            (Resolve(time=closed_at, node=node, alert=latest[node], relearn=True), appended_at)
            for node in ("removed", "accepted")
        )
    return alerts + process(entries[len(early) :]), next(offsets)
