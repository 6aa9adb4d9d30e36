"""What `collect` does: opens a source of telemetry, and publishes its records."""
