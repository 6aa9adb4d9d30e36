"""History in DuckDB, and the pages, API, metrics and reports that are built from it."""
