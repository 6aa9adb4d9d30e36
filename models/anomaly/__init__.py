"""Online models for what no named detector knows."""
