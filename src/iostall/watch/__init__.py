"""Looks at a node, a process or a Slurm job from outside, while it runs."""
