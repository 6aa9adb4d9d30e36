"""Brings the node stage's checkpoints of older formats up to date. Each works on plain data, by stored names."""

from typing import Any

from gpuvigil.models.core.window_buffer import pack


def _from_2(state: Any) -> None:
    """The fact detectors move into one table, and some columns are renamed."""
    renamed = {
        "job.worked_s": "job.busy_s",
        "job.dabbled_s": "job.partly_busy_s",
        "power.unrest": "power.excess_swing",
        # A count of like rises is about as much evidence of a leak, and keeps an open alert open.
        "oom_risk.rises": "oom_risk.evidence",
    }
    # Servers are now recognised by the pattern of their work.
    state["columns"].pop("idle_allocated.bursts", None)
    state["columns"] = {
        renamed.get(name, name.replace(".latch.", ".debouncer.")): span for name, span in state["columns"].items()
    }
    detectors = {"lost": "gpu_lost", "xids": "xids", "switches": "sxids", "stalls": "driver_stalled", "ports": "ports"}
    for node in state["nodes"].values():
        node["fact_detectors"] = {new: node.pop(old) for old, new in detectors.items() if old in node}
        node["activity"] = node.pop("silence", {})
        # The same finding is among the node's facts.
        node["activity"].pop("finding", None)


def _from_3(state: Any) -> None:
    """A window was one series for each metric, which could end early, and is now one row for each sample."""
    open_windows = [node["buffer"] for node in state["nodes"].values()]
    for buffer in open_windows + [waiting[1] for waiting in state.get("waiting", ())]:
        series, missing = buffer.pop("series"), pack([None] * len(buffer["gpus"]))
        spans = [slice(n * len(missing), (n + 1) * len(missing)) for n in range(len(buffer["times"]))]
        buffer["sampled"] = list(series)
        buffer["rows"] = [b"".join(each[span] or missing for each in series.values()) for span in spans]


MIGRATIONS = {2: _from_2, 3: _from_3}
