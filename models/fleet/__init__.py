"""The fleet stage, which turns facts and window summaries into alerts."""
