"""Checkpoints on the local disk and on shared storage. Nothing here needs PyTorch, so the agent can use it."""
