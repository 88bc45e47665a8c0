"""Tests of what users rely on: commands, JSON, Python names, metric names and stored formats.

They use only the public surface, so moving or renaming a module needs no edit here. After an intended change,
regenerate the surface and the golden files, and review the difference:

    IOSTALL_REGENERATE=1 .venv/bin/python -m pytest tests/compatibility
"""
