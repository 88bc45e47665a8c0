"""What was measured to be safe, and the means to keep to it."""
