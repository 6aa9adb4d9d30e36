"""The engine: features, detectors and the alert lifecycle. No I/O, no wall clock and no Faust."""
