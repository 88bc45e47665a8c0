"""The versioned run directory, specified in docs/recording.md."""
