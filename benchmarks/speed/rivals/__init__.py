"""Programs to measure gpuvigil against. Each takes brokers, a topic, and the records to warm up on and to end at."""
