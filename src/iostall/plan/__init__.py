"""Desk checks: what a cluster can carry on paper, and what would help."""
