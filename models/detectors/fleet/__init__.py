"""Detectors that compare the nodes of a cluster."""
