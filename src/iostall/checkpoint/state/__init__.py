"""The job's objects: how each kind is taken apart for a save, and put back in place."""
