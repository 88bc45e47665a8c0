"""Loads iostall into a job's own Python. Its features share the step clock and the hook registry there.

This package is loaded by path, under another name. So it imports only the standard library, and the rest of iostall
only by relative name. No fault here may reach the job.
"""
