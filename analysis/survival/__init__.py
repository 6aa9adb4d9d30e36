"""Survival curves, failure rates and spares, from the fleet's own history and from repair logs."""
