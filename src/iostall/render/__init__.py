"""Formatting only: the terminal and JSON show the same result objects."""
