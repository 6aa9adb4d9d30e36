"""What `serve` does, and how other commands reach it."""
