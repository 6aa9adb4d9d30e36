"""Reads saved logs. Their format, compression and encoding are detected from their content."""
