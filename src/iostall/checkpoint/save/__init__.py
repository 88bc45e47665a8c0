"""A save: the copy in memory, the write to the local disk, and the wait for shared storage."""
