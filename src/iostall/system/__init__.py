"""The operating system's files, processes and network links. Nothing here knows about training."""
