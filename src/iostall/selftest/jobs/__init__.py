"""The PyTorch jobs that the checks start, each in a process of its own."""
