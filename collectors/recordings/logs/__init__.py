"""Kernel logs and NVIDIA bug reports."""
