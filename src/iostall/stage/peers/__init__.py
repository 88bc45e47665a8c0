"""Nodes that pool their caches."""
