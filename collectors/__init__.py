"""Where telemetry comes from: this node, dcgm-exporter, Prometheus and recordings."""
