"""A node's sources other than NVML: its kernel log, network ports, CPUs and sensors."""
