"""Simulates a fleet from a seed, with workloads, thermal lag and labelled faults."""
