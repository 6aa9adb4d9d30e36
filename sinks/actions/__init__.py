"""Takes faulty nodes out of service and puts them back, within the configured limits."""
