"""Finds and scrapes Prometheus exporters of any kind."""
