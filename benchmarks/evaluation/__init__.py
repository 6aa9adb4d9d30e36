"""Detection, measured: `make evaluate`."""
