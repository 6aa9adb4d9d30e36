"""Detectors that check every record of one node, and need no baseline."""
