"""Counters of the whole host, one source to a file."""
