"""A small cluster for `iostall plan`."""

SMALL = """
cluster.nodes = 10
storage.bandwidth = "10GB/s"
checkpoint.size = "1TB"
checkpoint.interval = "1000s"
"""
