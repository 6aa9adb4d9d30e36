"""Kafka: settings, topics, publishing, subscribing, and the demo's embedded broker."""
