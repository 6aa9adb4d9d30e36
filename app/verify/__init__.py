"""Judges one node: as it stands, for `check`, and under a load, for `verify`."""
