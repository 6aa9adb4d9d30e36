"""Recordings, as people saved them. The format, compression and encoding are told by content."""
