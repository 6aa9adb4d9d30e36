"""Reads a site's repair log from a CSV file."""
