"""The detectors that need many nodes, or a long memory."""
