"""What a job calls to save and restore. See docs/checkpoints.md."""
