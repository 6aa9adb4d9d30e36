"""Answers that are computed from the history: costs, fitness, records and survival."""
