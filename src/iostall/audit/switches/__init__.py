"""Saved configurations of switches. Each dialect is read into the same `model`, with its defaults filled in."""
