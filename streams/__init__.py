"""The Faust worker, and its checkpoints."""
