"""Tests iostall against planted ground truth, on the hardware that it finds."""
