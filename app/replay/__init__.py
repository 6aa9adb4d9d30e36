"""Runs the engine in this process on recorded or live telemetry, for `replay` and `watch`."""
