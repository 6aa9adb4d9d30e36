"""Turns findings into alerts, and groups, inhibits and resolves them."""
