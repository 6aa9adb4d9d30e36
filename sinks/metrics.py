"""The Prometheus metrics of `notify`."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class NotifyMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gpuvigil_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"gpuvigil_{name}", meaning, labels, registry=registry)

        self.is_leader = gauge("notify_leader", "1 in a copy that delivers or acts.")
        self.standing_by = gauge("notify_standing_by", "1 for each piece of work that another copy does.", "work")
        self.delivered = counter("notifications", "What a receiver has taken.", "receiver")
        self.dead_letters = counter("dead_letters", "Records that were set aside.", "receiver")
        self.receiver_up = gauge("receiver_up", "0 from an attempt that failed until one that succeeds.", "receiver")
        self.lag = gauge("receiver_lag_records", "Alert records that wait for a receiver.", "receiver")
        self.actions = counter("actions", "Records written to the actions topic.", "action", "outcome")
        self.nodes_held = gauge("nodes_held", "Nodes that gpuvigil has taken out of service, or would have.")
        self.nodes_over_cap = gauge("nodes_over_cap", "Nodes with an open alert that the cap left in service.")
