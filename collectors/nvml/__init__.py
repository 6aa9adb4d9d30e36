"""NVML, read in a child process because a call into a sick driver may never return."""
