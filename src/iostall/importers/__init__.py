"""Puts saved files and Prometheus queries on a recording's timeline."""
