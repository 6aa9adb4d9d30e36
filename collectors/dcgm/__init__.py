"""DCGM's metrics: live from dcgm-exporter, or their history from Prometheus."""
