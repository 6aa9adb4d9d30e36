"""What is worked out from samples before any detector runs: rolling features, baselines, trends and peers."""
