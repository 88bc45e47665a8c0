"""What loads iostall into a job's own Python, and what its features share there.

This package is loaded by path, under another name. So it imports only the standard library, and the rest of iostall
only by relative name. No fault here may reach the job.
"""
