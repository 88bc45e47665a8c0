"""The cache on disk. It never opens a source."""
