"""Counters as named series over time, whether they were recorded live or imported."""
