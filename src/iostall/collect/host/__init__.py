"""Counters of the whole host. Each file holds one source."""
