"""Helpers that several test files or benchmarks share. `jobs` has the scripts that they run as training jobs."""
