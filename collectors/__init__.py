"""Where telemetry comes from: NVML and recordings."""
