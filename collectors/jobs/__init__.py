"""Whose work runs on each GPU: Slurm jobs, Kubernetes pods, and what training loops report."""
