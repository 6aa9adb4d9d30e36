"""Detectors that need no window and no learning. They see every record, and report at once."""
