"""The node's background mover: one process for each node and user."""
