"""The online models behind `anomaly`."""
