"""A seeded fleet with workloads, thermal lag and labelled faults."""
