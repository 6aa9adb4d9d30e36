"""Models that learn from the fleet: the anomaly models and the risk of failure."""
