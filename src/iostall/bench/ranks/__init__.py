"""The ranks of a benchmark: one leads, and all carry out its orders."""
