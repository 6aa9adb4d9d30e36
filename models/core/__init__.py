"""What the rest is built from: windows of samples, findings, the debouncer and stored state."""
