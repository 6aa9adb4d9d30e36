"""Detectors that score each GPU over one window of its node."""
