"""Experiments on a cluster. Their results are plain data, derived from their recordings."""
