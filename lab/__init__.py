"""A small cluster on one machine, for tests and benchmarks. See docs/lab.md."""

from lab.cluster import Lab, unavailable

__all__ = ["Lab", "unavailable"]
