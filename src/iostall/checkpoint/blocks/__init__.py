"""A rank's state as blocks of memory, each of which is one file of the checkpoint."""
