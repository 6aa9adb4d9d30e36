"""The node stage, which turns telemetry records into facts and window summaries."""
