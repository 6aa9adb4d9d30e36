"""Saved output of DCGM and dcgm-exporter."""
