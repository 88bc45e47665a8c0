"""Hooks inside the job.

This package is loaded by path, under another name, into the job's own Python. So it imports only the
standard library, and the rest of iostall only by relative name. No fault here may reach the job.
"""
