"""The DuckDB file that `serve` keeps, and the fleet's present state."""
