"""The detectors. `base` says what one is, and `registry` lists them all."""
