"""The HTTP client, and the small server behind /metrics and /healthz."""
