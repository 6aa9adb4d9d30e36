"""What a node knows beside NVML: its kernel log, network ports, CPUs and sensors."""
