"""A small cluster on one machine, for tests and benchmarks. See docs/development.md."""

from lab.cluster import Lab, unavailable

__all__ = ["Lab", "unavailable"]
