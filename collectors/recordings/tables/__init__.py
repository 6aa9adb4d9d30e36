"""CSV and JSON Lines, from nvidia-smi and from other loggers."""
