"""A restore: choosing a checkpoint, reading it, and filling the job's state."""
