"""The online models behind the anomaly score."""
