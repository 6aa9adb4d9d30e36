"""Delivers alerts to receivers, and acts on the fleet in response to them."""
