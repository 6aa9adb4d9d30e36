"""Brings the fleet stage's checkpoints of older formats up to date. Each works on plain data, by stored names."""

from typing import Any

from gpuvigil.models.forecast.past import SAME_FAULT_S


def _from_2(state: Any) -> None:
    """The fleet detectors move into one table, and all keep their suspects in the debouncer's form."""
    for cluster in state["clusters"].values():
        compared, anomaly = cluster.pop("comparisons", {}), cluster.pop("anomalies", {})
        unlike_peers: Any = {}
        imbalance: Any = {}
        for node, watches in compared.get("watches", {}).get("by_node", {}).items():
            for (kind, index), watch in watches.items():
                by_node = imbalance if kind == "load_imbalance" else unlike_peers
                by_node.setdefault(node, {})[kind, index] = _count_watch(watch)
        for run in compared.get("throughput", {}).get("runs", {}).values():
            run["watch"] = run["watch"] and _count_watch(run["watch"])
        for suspects in anomaly.get("suspects", {}).values():
            for each in suspects.values():
                # Healthy samples were not counted. One a second leaves it to the healthy time to resolve the finding.
                sound_s = each.pop("ordinary_s")
                each["counts"] = each.pop("strange_s"), each.pop("strange_samples"), sound_s, sound_s
        cluster["groups"] = compared.get("loads", {})
        cluster["detectors"] = {
            "unlike_peers": {"suspects": {"by_node": unlike_peers}},
            "load_imbalance": compared.get("imbalance", {}) | {"suspects": {"by_node": imbalance}},
            "throughput_drop": compared.get("throughput", {}),
            "anomaly": anomaly,
            "driver_drift": cluster.pop("drivers", {}),
            "failure_risk": cluster.pop("risks", {}),
        }


def _count_watch(watch: Any) -> Any:
    watch["counts"] = watch.pop("faulty_s"), watch.pop("faulty_samples"), watch.pop("sound_s"), 0
    return watch


def _from_4(state: Any) -> None:
    """An orphan's suppression now follows from the config, and a recording's alerts say what they are.

    `anomaly` keys a GPU with no UUID by its node as well as its index. The ranking's history of faults joins the
    predictor's. Reports wait by node.
    """
    for (_, recording), cluster in state["clusters"].items():
        for waiting in (cluster["waiting"], cluster["waiting_facts"]):
            waiting |= {window: _by_node(reports) for window, reports in waiting.items()}
        suspects = cluster["detectors"].get("anomaly", {}).get("suspects", {})
        for node, own in suspects.items():
            suspects[node] = {f"{node}/{key}" if key.isdecimal() else key: suspect for key, suspect in own.items()}
        _join_histories(cluster["detectors"].get("failure_risk", {}))
        worked_at = cluster["detectors"].pop("saving_rank", {}).get("worked_at", {})
        cluster["detectors"]["hangs"] = {"jobs": {job: {"worked_at": time} for job, time in worked_at.items()}}
        lifecycle = cluster["lifecycle"]
        for orphan in lifecycle.get("orphans", {}).get("by_id", {}).values():
            orphan.pop("suppressed", None)
            orphan["shown_at"] = orphan["alert"]["time"]
        for episode in lifecycle["episodes"].values() if recording else ():
            if episode["alert"]:
                episode["alert"]["recorded"] = True


def _by_node(reports: Any) -> Any:
    by_node: Any = {}
    for report in reports:
        by_node.setdefault(report["node"], []).append(report)
    return by_node


def _join_histories(risk: Any) -> None:
    """The ranking knew each fault's name and start, and the predictor knew the hard ones and the last lesser ones."""
    past = risk.setdefault("forecast", {}).setdefault("predictor", {}).setdefault("past", {})
    lesser = past["lesser"] = {
        key: [_fault(time, time, kind, None) for kind, time in own.items()]
        for key, own in past.get("lesser", {}).items()
    }
    histories = risk.pop("histories", {})
    risk["due"] = {key: history["due"] for key, history in histories.items() if history["due"]}
    risk["tickets"] = {key: history["finding"] for key, history in histories.items() if history["finding"]}
    for key, history in histories.items():
        for start, name in history["faults"]:
            hard = past.get("hard", {}).get(key, ())
            if same := [f for f in hard if f["start"] - SAME_FAULT_S <= start <= f["end"] and "name" not in f]:
                same[0]["name"] = name
            else:
                end = max(history["faulty_at"], start) if start == history["faults"][-1][0] else start
                lesser.setdefault(key, []).append(_fault(start, end, name.split()[0].lower(), name))
    for own in lesser.values():
        own.sort(key=lambda fault: fault["end"])


def _fault(start: float, end: float, kind: str, name: str | None) -> Any:
    return {"start": start, "end": end, "resumed": start, "kinds": [kind], "name": name}


MIGRATIONS = {2: _from_2, 4: _from_4}
