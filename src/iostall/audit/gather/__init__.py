"""Reads this host's facts. It changes nothing, and leaves a mount to children that it can abandon."""
