"""Where alerts go from their topic: receivers, and actions on the fleet."""
