"""Reads NVML in a child process, because a call into a faulty driver may never return."""
