"""Tests with real commands, PyTorch, Redis or a browser. They are marked slow."""
