"""Training traffic: the built-in loop, or a command of the user."""
